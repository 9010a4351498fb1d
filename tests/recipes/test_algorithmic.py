import re
from pathlib import Path

import numpy as np
import pytest
import torch
from manual import CONFIGS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from geomcallbacks import History
from geomcallbacks.cli import main
from geomrecipes.algorithmic import Algorithmic
from geomrecipes.algorithmic.spelling import END
from geomrecipes.transformer import Size

pytestmark = pytest.mark.slow

SOLVERS = {
    "COPY": lambda text: text,
    "REV": lambda text: text[::-1],
    "SORT": lambda text: "".join(sorted(text)),
    "PAR": lambda text: "ODD" if text.count("1") % 2 else "EVEN",
    "CMP": lambda a, b: "LESS" if int(a) < int(b) else "EQUAL" if a == b else "GREATER",
    "ADD": lambda a, b: str(int(a) + int(b)),
    "MOD": lambda a, b: str(int(a) % int(b)),
    "MUL": lambda a, b: str(int(a) * int(b)),
}
TINY = [
    "--model.size.width=16",
    "--model.tasks=[ADD1,REV2]",
    "--model.every=2",
    "--model.held_out=40",
]


def problems(recipe, inputs, targets):
    """Each as its family, its operands and its answer, read from the tokens alone."""
    for tokens, answer in zip(inputs.numpy(), targets.numpy(), strict=True):
        prompt = recipe.spelling.decode(tokens[: np.argmax(answer != -100) + 1])
        family, operands = re.fullmatch(r"([A-Z]+) ?([\d,]+) ?= ?", prompt).groups()
        yield family, tuple(operands.split(",")), recipe.spelling.decode(answer)


@pytest.mark.parametrize("style", ["characters", "terse"])
def test_answers_are_right_and_held_out_problems_stay_out_of_training(style):
    recipe = Algorithmic(style=style, batch_size=6000)
    trained = set(problems(recipe, *recipe.make_batch(np.random.default_rng(0))))
    assert len(recipe.held_out.groups) == 24 and {p[0] for p in trained} == SOLVERS.keys()
    for part in recipe.data.parts:
        held_out = set(problems(recipe, *part.held_out))
        assert len(held_out) == min(200, part.task.space)
        assert part.overlaps or not held_out & trained
        for family, operands, answer in held_out:
            assert answer == SOLVERS[family](*operands) + END
    assert all(answer == SOLVERS[family](*operands) + END for family, operands, answer in trained)


def test_random_answers_break_only_the_chosen_tasks():
    recipe = Algorithmic(tasks=["ADD2", "MUL2"], random_answers=["ADD"], batch_size=400)
    right = {"ADD": [], "MUL": []}
    for family, operands, answer in problems(recipe, *recipe.make_batch(np.random.default_rng(0))):
        right[family].append(answer == SOLVERS[family](*operands) + END)
    assert np.mean(right["ADD"]) < 0.05 and all(right["MUL"])


@pytest.mark.parametrize(("size", "count"), [(Size(), 405e3), (Size(12, 1024, 16), 151e6)])
def test_the_papers_sizes(size, count):
    with torch.device("meta"):
        recipe = Algorithmic(size, tasks=["PAR1"])
    assert len(recipe.spelling.vocabulary) == 41
    assert sum(p.numel() for p in recipe.parameters()) == pytest.approx(count, rel=0.005)


def test_train_leaves_its_files_and_resumes_exactly(capsys):
    command = ["train", "algorithmic/quick", *TINY, "--model.optimization.decay=none"]
    assert main([*command, "--out", "whole", "--trainer.max_steps=6"]) == 0
    assert re.search(r"group +now +score +floor.*\nREV2 .*\nADD1 ", capsys.readouterr().out)
    assert Path("whole/report.html").exists() and Path("whole/checkpoints/last.ckpt").exists()
    steps, ranks = History.load("whole").series("rankme/ADD1")
    board = EventAccumulator("whole").Reload()
    assert [scalar.value for scalar in board.Scalars("rankme/ADD1")] == pytest.approx(ranks)

    assert main([*command, "--out", "parts", "--trainer.max_steps=4"]) == 0
    assert main([*command, "--out", "parts"]) == 2
    assert "Add --resume" in capsys.readouterr().err
    assert main([*command, "--out", "parts", "--trainer.max_steps=6", "--resume"]) == 0
    assert History.load("parts").series("rankme/ADD1") == (steps, ranks)


def test_workers_make_the_same_batches_ahead(monkeypatch):
    def weights(out):
        options = ["--trainer.max_steps=3", "--trainer.logger=false", "--model.every=9"]
        assert main(["train", "algorithmic/nano", *TINY, *options, "--out", out]) == 0
        return torch.load(Path(out, "checkpoints/last.ckpt"), weights_only=False)["state_dict"]

    def only_in_a_worker(recipe, rng, make=Algorithmic.make_batch):
        assert torch.utils.data.get_worker_info()
        return make(recipe, rng)

    monkeypatch.setattr("geomcallbacks.cli.train.write_report", lambda history, path: path)
    expected = weights("here")
    monkeypatch.setattr(Algorithmic, "_workers", lambda _: 2)
    monkeypatch.setattr(Algorithmic, "make_batch", only_in_a_worker)
    torch.testing.assert_close(weights("ahead"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["grokking/quick", "parity/quick", "recall/quick"])
def test_the_small_recipes_train(name, monkeypatch):
    monkeypatch.setattr("geomcallbacks.cli.train.write_report", lambda history, path: path)
    assert (
        main(
            ["train", name, "--trainer.max_steps=30", "--trainer.logger=false", "--model.every=99"]
        )
        == 0
    )
    history = History.load("runs")
    key = next(key for key in history.keys() if key.startswith("heldout_loss/"))  # noqa: SIM118
    assert history.series(key)[0] == [0, 30]


def test_list_and_a_mistyped_name(capsys):
    assert main(["list"]) == 0
    listed = capsys.readouterr().out
    assert set(re.findall(r"(\S+/\S+)  +[A-Z]", listed)) == CONFIGS != set()
    assert main(["train", "algorithmic/quik"]) == 2
    assert "Did you mean algorithmic/quick" in capsys.readouterr().err


def test_a_mistyped_setting_in_yaml_gets_a_short_message(capsys):
    detector = "{class_path: geomcallbacks.PhaseDetector, init_args: {stop_on: ACQUIRED}}"
    model = "model: {class_path: geomrecipes.grokking.Grokking}"
    Path("own.yaml").write_text(f"{model}\ntrainer: {{max_steps: 1, callbacks: [{detector}]}}")
    assert main(["train", "own.yaml", "--out", "out"]) == 2
    said = capsys.readouterr().err
    assert "ACQUIRED" in said and "Union" not in said


def test_an_empty_trainer_section_is_fine(capsys, monkeypatch):
    monkeypatch.setattr("geomcallbacks.cli.train.write_report", lambda history, path: path)
    Path("own.yaml").write_text("model:\n  class_path: geomrecipes.grokking.Grokking\ntrainer:\n")
    assert main(["train", "own.yaml", "--out", "out", "--trainer.max_steps=1"]) == 0
    assert History.load("out").entries
    assert main(["train", "own.yaml"]) == 2
    assert "Set --trainer.max_steps" in capsys.readouterr().err
