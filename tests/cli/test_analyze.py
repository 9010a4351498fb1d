import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from analysis.tiny_lms import Counting, TinyLM, assert_same_values, gpt2, word_tokenizer
from lightning.pytorch.cli import LightningCLI
from matplotlib.text import Text
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from geomcallbacks import History
from geomcallbacks.cli import main
from geomcallbacks.functional import rankme
from geomcallbacks.reporting import plot_comparison, write_report

pytestmark = pytest.mark.slow

WORDS = list("abcdefghijklmnopq")
EXACT = ("rankme/", "rankme_layers", "heldout_accuracy", "heldout_loss")
EVERY_TEN = {
    "class_path": "lightning.pytorch.callbacks.ModelCheckpoint",
    "init_args": {"every_n_train_steps": 10, "save_top_k": -1},
}


@pytest.fixture(autouse=True)
def without_figures(monkeypatch):
    monkeypatch.setattr("geomcallbacks.reporting.api.write_report", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # restored after seed_everything sets them
        monkeypatch.setenv(name, "0")


@pytest.fixture
def model():
    model = gpt2().eval()
    model.save_pretrained("lm")
    word_tokenizer(WORDS).save_pretrained("lm")
    return model


def analyze(command):
    assert main(["analyze", *command.split(), "--out", "out"]) == 0
    return History.load("out")


def sentences(count, shortest, longest):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, rng.integers(shortest, longest + 1))) for _ in range(count)]


def ids(text):
    return torch.tensor([[3 + WORDS.index(word) for word in text.split()]])


def test_text_is_read_at_the_chosen_token_and_leaves_a_report(model, monkeypatch, capsys):
    monkeypatch.setattr("geomcallbacks.reporting.api.write_report", write_report)
    lines = sentences(32, 6, 12)
    Path("text.txt").write_text("\n\n".join(["a b", *lines]))
    history = analyze("lm --data text.txt --tokens 6 --measures layers pga")
    states = model(torch.cat([ids(line)[:, :6] for line in lines]), output_hidden_states=True)
    expected = rankme(states.hidden_states[1][:, 5])
    key = "rankme_layers/val/transformer.h.0"
    assert history.series(key) == ([0], [pytest.approx(expected, abs=1e-4)])
    assert EventAccumulator("out").Reload().Scalars(key)[0].value == pytest.approx(
        expected, abs=1e-4
    )
    assert "PGA" in Path("out/report.html").read_text()
    z = history.last("c10/pga_layers/val/transformer.h.1")[1]
    rows = [
        row for row in capsys.readouterr().out.splitlines() if row.startswith("transformer.h.1")
    ]
    assert rows[-1].endswith(f" {z:.3g}")


def test_left_and_right_padding_give_what_unpadded_prompts_give(model):
    prompts = sentences(40, 3, 12)
    outputs = [model(ids(prompt), output_hidden_states=True) for prompt in prompts]
    greedy = [WORDS[3:][int(output.logits[0, -1, 6:].argmax())] for output in outputs]
    answers = [word if n % 2 else "a b" for n, word in enumerate(greedy)]
    lines = [json.dumps({"prompt": p, "answer": a}) for p, a in zip(prompts, answers, strict=True)]
    Path("set.jsonl").write_text("\n".join(lines))
    right = analyze("lm --data set.jsonl --padding right")
    Path("out").rename("right")
    left = analyze("lm --data set.jsonl --padding left")
    assert_same_values(right, left, (*EXACT, "probe_layers"), 1e-4)
    assert_same_values(right, left, ("pga_layers", "c10/pga_layers"), 1e-2)
    expected = rankme(torch.cat([output.hidden_states[1][:, -1] for output in outputs]))
    assert left.last("rankme_layers/val/transformer.h.0")[1] == pytest.approx(expected, abs=1e-4)
    right_ones = [
        o.logits[0, -1].argmax() == ids(a)[0, 0] for o, a in zip(outputs, answers, strict=True)
    ]
    assert left.last("heldout_accuracy/val")[1] == pytest.approx(sum(right_ones[1::2]) / 40)


def test_the_bundled_sets_are_the_default_and_folders_may_share_a_tokenizer(model):
    gpt2(seed=1).save_pretrained("later")
    history = analyze("later lm --steps 500 100 --size 8 --measures rankme accuracy")
    for group in ("agreement", "word_meaning", "arithmetic", "deduction"):
        assert history.series(f"rankme/{group}")[0] == [100, 500]
    assert [info.data["name"] for info in history.info("model")] == ["lm", "later"]
    assert history.info("detector")[0].data["wirings"]["deduction"]["chance"] == 0.5


def compared(history):
    """Returns the runs that a comparison names."""
    texts = (text.get_text() for text in plot_comparison(history).findobj(Text))
    return list(dict.fromkeys(text for text in texts if text in ("out", "lm", "tuned", "aligned")))


def test_the_latest_call_says_whether_the_models_are_one_run(model):
    gpt2(seed=1).save_pretrained("tuned")
    gpt2(seed=2).save_pretrained("aligned")
    options = "--size 8 --measures rankme"
    assert compared(analyze(f"lm tuned --steps 0 1 {options}")) == ["out"]
    assert compared(analyze(f"lm tuned aligned {options}")) == ["lm", "tuned", "aligned"]


def test_mistakes_end_with_their_remedy(model, capsys):
    gpt2().save_pretrained("bare")
    gpt2().save_pretrained("other")
    word_tokenizer([*"rstuvwxyz", *WORDS]).save_pretrained("other")
    Path("text.txt").write_text("\n".join(sentences(20, 40, 40)))
    Path("bad.jsonl").write_text('{"prompt": "a", "answer": "b"}\n{')
    torch.save(TinyLM().state_dict(), "weights.ckpt")
    for command, message in {
        "lm --data bad.jsonl": "Line 2 of bad.jsonl",
        "lm --data gone.txt": "no file gone.txt",
        "lm --data text.txt arithmetic": "Analyze them apart",
        "lm --data text.txt --tokens 65": "takes 64 tokens",
        "bare --data text.txt": "--tokenizer",
        "lm other --data text.txt": "another tokenizer",
        "bare --data text.txt --tokenizer other": "the model knows 20",
        "lm bare --steps 1": "2 different numbers",
        "lm --szie 3": "unrecognized arguments",
        "weights.ckpt": "--config",
    }.items():
        assert main(["analyze", *command.split()]) == 2
        assert message in capsys.readouterr().err


def test_a_recipes_checkpoints_give_its_live_values():
    config = {
        "seed_everything": 0,
        "model": {
            "class_path": "geomrecipes.algorithmic.Algorithmic",
            "init_args": {"size": {"width": 16}, "tasks": ["ADD2"], "held_out": 32, "every": 10},
        },
        "trainer": {"max_steps": 20, "callbacks": [EVERY_TEN], "enable_progress_bar": False},
    }
    Path("tiny.yaml").write_text(yaml.safe_dump(config))
    assert main(["train", "tiny.yaml", "--out", "run"]) == 0
    later = analyze("run --config run/config.yaml --measures pga --remove-components 1")
    assert later.series("pga_layers/ADD2/blocks.1")[0] == [10, 20]
    assert_same_values(History.load("run"), later, EXACT, 1e-4)


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_a_config_without_classes_takes_them_from_the_command(capsys):
    ours = [{"class_path": "geomcallbacks.RankMe", "init_args": {"every": 10, "layer": "blocks.0"}}]
    trainer = {"max_steps": 20, "callbacks": [EVERY_TEN, *ours], "enable_progress_bar": False}
    arguments = {
        "trainer": trainer,
        "model": {"width": 12},
        "data": {"examples": 30, "at_random": True},
    }
    cli = LightningCLI(TinyLM, Counting, run=False, args=arguments | {"seed_everything": 7})
    cli.trainer.fit(cli.model, cli.datamodule)
    folder = Path("lightning_logs/version_0")
    command = f"{folder} --config {folder}/config.yaml"
    assert main(["analyze", *command.split()]) == 2
    assert "--model-class" in capsys.readouterr().err
    command += " --model-class analysis.tiny_lms.TinyLM --data-class analysis.tiny_lms.Counting"
    assert_same_values(History.load(folder), analyze(command), ("rankme/", "top_share"), 1e-4)
    Path("out").rename("first")
    assert (
        analyze(f"{command} --data.examples 20").info("inferred")[0].data["held_out"][0]["examples"]
        == "val (20)"
    )
