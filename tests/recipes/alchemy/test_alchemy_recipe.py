import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, Trainer

from geomcallbacks import History
from geomrecipes.alchemy import Alchemy, hops, plasticity, stages
from geomrecipes.alchemy.sweeping import Outcome, Run
from geomrecipes.transformer import Size

pytestmark = pytest.mark.slow

TINY = ["--model.size.layers=1", "--model.size.width=8", "--model.held_out=8", "--model.every=2"]


def test_withheld_is_learned_in_stages_whose_factors_multiply_to_the_accuracy(capsys):
    run = Run(Path("run"), "withheld-quick", 0, ["--model.held_out=48"])
    outcome, history = run.outcome(), run.history()
    assert outcome.accuracy >= 0.95
    assert outcome.last_step == max(outcome.completed.values()) + 20
    frame = history.to_frame().pivot(index="step", columns="key", values="value")
    product = frame[[f"event_{stage}/val" for stage in "ABC"]].prod(axis=1)
    np.testing.assert_allclose(product, frame["heldout_accuracy/val"])
    chance = [history.first(f"event_{stage}_chance/val")[1] for stage in "ABC"]
    assert chance == [8 / 108, 1 / 2, 1 / 4]
    stages.main(["run"])
    assert f"accuracy {outcome.accuracy:.3f}" in capsys.readouterr().out
    assert Path("stages.png").stat().st_size


@pytest.mark.parametrize("task", ["withheld", "composition", "decomposition"])
def test_the_paper_configs_build_two_million_parameters(task):
    model = Run(Path("run"), f"{task}-paper", 0, []).build().model
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(2.1e6, 0.03)
    queries = len(model.seen) * len(model.task.asked)
    assert model.every == math.ceil(queries / model.batch_size)


@pytest.mark.parametrize(("encoding", "queries"), [("paper", 1), ("compact", 2)])
def test_both_encodings_train_with_the_geometry_measured(encoding, queries):
    size = Size(layers=2, width=16, mlp_ratio=2)
    model = Alchemy(encoding=encoding, size=size, batch_size=8, queries=queries, held_out=24)
    before = [parameter.clone() for parameter in model.parameters()]
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_steps=2, **options).fit(model)
    assert not any(map(torch.equal, before, model.parameters()))
    history = History.load(".")
    for key in ("rankme/val", "rankme_layers/val/blocks.0", "probe_accuracy/val", "event_A/val"):
        assert history.series(key)[0] == [0, 2]
    assert history.last_step("reward/event_adjacent/val") == 2


def test_queries_that_share_a_support_cannot_see_each_other():
    model = Alchemy("composition")
    batch = model.make_batch(np.random.default_rng(0))
    alone = [model(batch["support"], query) for query in batch["queries"].split(1, 1)]
    torch.testing.assert_close(model(batch["support"], batch["queries"]), torch.cat(alone, 1))


def test_a_run_that_was_killed_goes_on_from_its_checkpoint():
    class Kill(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 3:
                raise MemoryError

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                trainer.save_checkpoint("broken/last.ckpt")

    broken, whole = (
        Run(Path(name), "withheld-quick", 0, [*TINY, "--trainer.max_steps=6"])
        for name in ("broken", "whole")
    )
    with pytest.raises(MemoryError):
        broken.outcome([Kill()])
    broken.outcome(), whole.outcome()
    assert broken.history().series("heldout_loss/val") == whole.history().series("heldout_loss/val")


def test_the_hop_sweep_reports_censored_runs_and_repeats_none(capsys):
    arguments = ["--out=sweep", "--hops=3", "--seeds=0", *TINY]
    hops.main([*arguments, "--trainer.max_steps=2"])
    printed = capsys.readouterr().out
    assert ">2" in printed and "seed0" in printed
    table = pd.read_csv("sweep/hops.csv")
    assert len(table) == 6 and table.censored.all()
    assert list(table.accuracy_without_transitions[::3]) == pytest.approx([2 / 3, 1 / 3])
    assert Path("sweep/hops.png").stat().st_size
    hops.main([*arguments, "--trainer.max_steps=2"])
    assert "seed0" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="other settings"):
        hops.main([*arguments, "--trainer.max_steps=4"])


def test_plasticity_branches_leave_the_baseline_only_where_frozen(capsys):
    arguments = ["--out=sweep", "--seeds=0", "--times=2", "--layers=head", *TINY]
    arguments += ["--trainer.max_steps=6"]
    with pytest.raises(SystemExit, match="no delay to measure"):
        plasticity.main(arguments)

    # So short a run completes nothing, so write that it did: first the baseline, then the control.
    def complete(name):
        path = Path("sweep/seed0", name, "outcome.json")
        completed = {"A": 2, "B": 4, "C": None}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"completed": completed}))

    complete("baseline")
    with pytest.raises(SystemExit, match="no delay to measure"):
        plasticity.main(arguments)
    complete("control-from-2")
    plasticity.main(arguments)
    baseline, control, frozen = (
        History.load(f"sweep/seed0/{name}").series("heldout_loss/val")[1]
        for name in ("baseline", "control-from-2", "head-from-2")
    )
    assert control == baseline and len(control) == 4
    assert frozen[:2] == baseline[:2] and frozen[2] != baseline[2]
    [row] = pd.read_csv("sweep/plasticity.csv").itertuples()
    assert (row.layer, row.stage, row.delay, row.censored) == ("head", "B", 2, True)
    assert Path("sweep/plasticity.png").stat().st_size
    with pytest.raises(SystemExit, match="2"):
        plasticity.main([*arguments, "--layers=tail"])
    assert "tail" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("steps", "label"),
    [([110, 130, 90], "10"), ([110, 130, None], "30"), ([110, None, None], ">300")],
)
def test_a_median_delay_is_a_bound_only_if_censoring_could_move_it(steps, label):
    control = Outcome({"A": 100}, 120, 1, 0)
    rows = [
        row | {"layer": "head", "time": 50}
        for step in steps
        for row in plasticity.delays(control, Outcome({"A": step}, 400, 1, 0), 50)
    ]
    assert list(plasticity.median_delays(pd.DataFrame(rows)).label) == [label]
