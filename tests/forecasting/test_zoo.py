import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import IN_PROCESSES, run_script

from forecasting.corpus import SERIES, read_runs, series_in
from forecasting.zoo.families.language import TEXT_VARIABLE
from forecasting.zoo.planning import plan_run
from forecasting.zoo.signals import describe
from forecasting.zoo.tasks import FAMILIES, IGNORE
from forecasting.zoo.training import train

ROOT = Path(__file__).parents[2]
SELF_CONTAINED = [name for name in FAMILIES if not name.startswith("tuned")]


@pytest.mark.slow
@pytest.mark.parametrize("family", SELF_CONTAINED)
def test_a_family_holds_examples_out_and_every_target_is_a_class_or_real(family, monkeypatch):
    monkeypatch.setenv(TEXT_VARIABLE, str(ROOT / "docs/results/benchmarks.md"))
    plan = plan_run(family, 1000)
    assert plan.batches.shape == (plan.settings.steps, plan.settings.batch)
    assert len(plan.inputs) == len(plan.targets) > plan.batches.max()
    assert np.isfinite(plan.inputs).all() and np.isfinite(plan.targets).all()
    if plan.targets.dtype.kind == "i":
        assert ((plan.targets >= 0) | (plan.targets == IGNORE)).all()
    assert all(0 < group.held_out < len(group.inputs) for group in plan.groups)


@pytest.mark.slow
@IN_PROCESSES
def test_a_run_of_the_corpus_follows_from_its_family_and_seed():
    runs = (run for run in read_runs(SERIES / "zoo.jsonl.gz") if "long_tail" in run["run"])
    stored = min(runs, key=lambda run: run["horizon"])
    text, seed = str(ROOT / "README.md"), stored["settings"]["seed"]
    options = ["--families", "long_tail", "--seeds", str(seed), str(seed + 1), "--workers", "1"]
    out = Path("runs.jsonl").absolute()
    for _ in range(2):  # the second finds nothing to do
        run_script("forecasting.zoo", str(out), text, *options)
    [made], [expected] = series_in(json.loads(out.read_text())), series_in(stored)
    assert made.steps == expected.steps
    assert made.columns["loss"] == pytest.approx(expected.columns["loss"], rel=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_as_the_cpu_does():
    def losses(device):
        plan = plan_run("commonest", 1000)
        plan = dataclasses.replace(plan, settings=dataclasses.replace(plan.settings, steps=20))
        training = train(plan, device)
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(StopIteration) as end:
            while True:
                next(training)
        return next(series_in(describe(end.value.value))).columns["loss"]

    assert losses("cuda") == pytest.approx(losses("cpu"), rel=0.02)
