"""analyze on what real training runs saved, against what the callbacks measured live."""

import gc
import json
import shutil
import sys
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning.pytorch as L
import pytest
import torch
from analysis.tiny_lms import (
    Counting,
    TinyLM,
    assert_same_values,
    counting,
    gpt2,
    pairs,
    quiet_trainer,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import AutoConfig

from geomcallbacks import (
    LLC,
    HeldOut,
    History,
    LayerwiseCollapse,
    LinearProbe,
    Measure,
    MeasurementWarning,
    PhaseDetector,
    RankMe,
    SetupError,
    SubspacePGA,
    TaskAccuracy,
    analyze,
    geometry_suite,
    replay,
)

CHEAP = (RankMe, LayerwiseCollapse, TaskAccuracy, LinearProbe)
STEPS = [0, 10, 20, 30, 40]
EXACT = ("rankme/", "rankme_layers", "alpha_req/", "pga_layers", "heldout_accuracy", "heldout_loss")


@pytest.fixture(autouse=True)
def without_figures(monkeypatch):
    """They take most of the time, and the command's tests cover the report."""
    monkeypatch.setattr("geomcallbacks.reporting.api.write_report", lambda *_: None)


def measures(held_out=None, **detector):
    return [
        *(kind(held_out, every=10, strict=True) for kind in CHEAP),
        PhaseDetector(**detector),
        SubspacePGA(held_out, every=10, subspaces=30, max_rows=48, strict=True),
        LLC(held_out, every=10, chains=2, draws=20, step_size=1e-4, strict=True),
    ]


def cheap(examples=40, **options):
    data = HeldOut(pairs(examples, 1))
    return [RankMe(data, **options), TaskAccuracy(data), PhaseDetector(patience=2)]


class Save(L.Callback):
    def __init__(self, save):
        self.save = save

    def on_train_start(self, trainer, module):
        self.save(trainer, module)

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % 10 == 0:
            self.save(trainer, module)


class Wrapped(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.lm = gpt2()

    def training_step(self, batch, _):
        return self.lm(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


@pytest.fixture(scope="module")
def lightning_run(tmp_path_factory):
    folder, callbacks = tmp_path_factory.mktemp("lightning"), measures()
    saver = ModelCheckpoint(
        folder / "checkpoints", every_n_train_steps=10, save_top_k=-1, save_last=True
    )
    first = Save(lambda t, _: t.global_step or t.save_checkpoint(folder / "checkpoints/start.ckpt"))
    torch.manual_seed(0)
    quiet_trainer(
        max_steps=40,
        default_root_dir=folder,
        enable_checkpointing=True,
        callbacks=[*callbacks, saver, first],
    ).fit(TinyLM(width=28), Counting())
    return folder, callbacks[0].history


@pytest.fixture(scope="module")
def checkpoints(lightning_run):
    folder = lightning_run[0] / "checkpoints"
    return [folder / "start.ckpt", *(next(folder.glob(f"*step={n}.ckpt")) for n in STEPS[1:])]


def assert_as_live(live, later):
    assert later.series("rankme/val")[0] == STEPS
    assert_same_values(live, later, EXACT, 1e-4)
    assert_same_values(live, later, ("probe_accuracy", "probe_layers"), 0.01)
    assert_same_values(live, later, ("llc/",), min(live.series("llc_stderr/val")[1]))
    assert set(later.keys()) == set(live.keys())
    assert later.events == live.events
    assert "acquired" in [event.kind for event in later.events]


@pytest.mark.slow
def test_lightning_checkpoints_give_the_live_values(lightning_run):
    folder, live = lightning_run
    seen = []
    callbacks = measures(on_event=seen.append)
    later = analyze(folder, callbacks, module=TinyLM, datamodule=Counting(), out="out")
    assert_as_live(live, later)
    assert seen == callbacks[4].events == replay(History.load("out")).events
    assert callbacks[0].history is later


@pytest.mark.slow
def test_hugging_face_folders_give_the_live_values(tmp_path):
    tokens = counting(48, 1)
    batch = {"input_ids": tokens, "labels": tokens}
    callbacks = measures(HeldOut(batch, model="lm"))
    saver = Save(
        lambda trainer, module: module.lm.save_pretrained(f"run/checkpoint-{trainer.global_step}")
    )
    quiet_trainer(max_steps=40, callbacks=[*callbacks, saver]).fit(
        Wrapped(), DataLoader(counting(2000, 0), 32)
    )
    assert_as_live(callbacks[0].history, analyze("run", measures(HeldOut(batch))))


@pytest.mark.slow
def test_a_broken_analysis_resumes_to_the_same_history(checkpoints):
    measured = []

    def until_interrupted(module, batches):
        measured.append(module.global_step)
        if measured == [0, 10, 20, 30] and Path("out").exists():
            raise KeyboardInterrupt
        return {"one": 1}

    def run(out=None):
        own = Measure(HeldOut(pairs(8, 1)), function=until_interrupted, metrics="one")
        return analyze(checkpoints, [*cheap(), own], module=TinyLM, out=out)

    whole = run()
    measured.clear()
    with pytest.raises(KeyboardInterrupt):
        run("out")
    with Path("out/geometry.jsonl").open("a") as file:
        file.write('{"type":"measurement","step":30,"values":{"rankme/val":1},"notes":{}}\n')
    for _ in range(2):
        run("out")
    assert measured == [0, 10, 20, 30, 30, 40]
    assert History.load("out").entries == whole.entries


def test_a_series_can_grow_but_nothing_else_may_change(lightning_run, checkpoints):
    def again(models, callbacks, out="out"):
        return analyze(models, callbacks, module=TinyLM, out=out)

    again(checkpoints[1:3], cheap())
    assert again(checkpoints[1:], cheap()).series("rankme/val")[0] == STEPS[1:]
    for models, callbacks, message in [
        (checkpoints, cheap(), "can't go back to step 0"),
        (checkpoints[1:], cheap(spectrum="covariance"), "RankMe's spectrum"),
        (checkpoints[1:], cheap(examples=41), "RankMe's data"),
        (checkpoints[1:], [*cheap()[:2], PhaseDetector()], "another PhaseDetector"),
        ({10: checkpoints[2]}, cheap(), "from another model"),
    ]:
        with pytest.raises(SetupError, match=message):
            again(models, callbacks)
    with pytest.raises(SetupError, match="history of a training run"):
        again(checkpoints, cheap(), out=lightning_run[0])


@pytest.mark.slow
def test_only_one_model_is_in_memory_at_a_time():
    weights = []

    def make():
        assert not any(weight() is not None for weight in weights)
        model = gpt2() if len(weights) < 20 else TinyLM()
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    callbacks = measures(HeldOut(pairs(16, 1)))
    gc.disable()
    try:
        history = analyze(dict.fromkeys(range(3), make), callbacks)
    finally:
        gc.enable()
    assert history.series("rankme/val")[0] == [0, 1, 2]
    assert not any(weight() is not None for weight in weights)


def test_the_users_module_and_randomness_are_left_as_they_were(checkpoints):
    module, logger = TinyLM(width=28), CSVLogger("logs")
    before, state = {k: v.clone() for k, v in module.state_dict().items()}, torch.get_rng_state()
    history = analyze(checkpoints, cheap(), module=module, logger=logger)
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert module.training
    assert module._trainer is None
    rows = Path(logger.log_dir, "metrics.csv").read_text().splitlines()
    assert len(rows) == 1 + len(STEPS)
    assert str(history.last("rankme/val")[1]) in rows[-1]


def test_a_detector_beside_the_suite_takes_the_place_of_its_own():
    callbacks = [*geometry_suite(HeldOut(pairs(16, 1))), PhaseDetector(patience=7)]
    [plan] = analyze(TinyLM(), callbacks).info("detector")
    assert plan.data["criterion"]["patience"] == 7


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(monkeypatch, capsys):
    model, shown = TinyLM(), []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(tqdm, "set_postfix_str", lambda _, text, refresh: shown.append(text))
    analyze({0: model, 5: model}, cheap())
    assert shown[:3] == ["pass 1 of val", "pass 2 of val", "nan_share/val"]
    printed = capsys.readouterr()
    assert "0/2" in printed.err
    assert "[2/2] step 5: TinyLM" in printed.out


def test_a_module_sees_its_checkpoints_step_and_its_own_transfer_hook(checkpoints):
    seen = mock.Mock()  # a set would be put back

    class Watching(TinyLM):
        def on_after_batch_transfer(self, batch, _):
            seen(self.global_step)
            return batch

    analyze(checkpoints, cheap(), module=Watching)
    assert {call.args[0] for call in seen.mock_calls} == set(STEPS)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_code_in_a_checkpoint_runs_only_when_trusted(checkpoints):
    saved = torch.load(checkpoints[1])
    saved["hyper_parameters"]["_instantiator"] = "no.such.function"
    torch.save(saved, "plain.ckpt")
    assert analyze("plain.ckpt", cheap(), module=TinyLM).series("rankme/val")[0] == [10]
    torch.save(saved | {"extra": Touch()}, "pickled.ckpt")
    with pytest.raises(SetupError, match="--trust-code"):
        analyze("pickled.ckpt", cheap(), module=TinyLM)
    assert not Path("ran").exists()
    analyze("pickled.ckpt", cheap(), module=TinyLM, trust_code=True)
    assert Path("ran").exists()


def test_code_in_a_model_folder_is_refused_and_missing_weights_are_named():
    gpt2().save_pretrained("model")
    path = Path("model/config.json")
    config = json.loads(path.read_text())
    Path("model/own.py").write_text("open('ran', 'w').close()")
    path.write_text(json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}))
    with pytest.raises(SetupError, match="--trust-code"):
        analyze("model", cheap())
    assert not Path("ran").exists()
    path.write_text(json.dumps(config | {"n_layer": 3}))
    with pytest.raises(SetupError, match="would be random"):
        analyze("model", cheap())


def test_mistakes_in_the_list_are_named(checkpoints):
    Path("empty").mkdir()
    Path("cut.ckpt").write_bytes(checkpoints[0].read_bytes()[:500])
    torch.save(torch.load(checkpoints[1]) | {"global_step": 0}, "other.ckpt")
    torch.save(TinyLM(width=28).state_dict(), "bare.pt")
    for models, options, message in [
        ([], {}, "no models"),
        ("empty", {}, "holds no .ckpt"),
        ("gone.ckpt", {}, "no file or folder"),
        ("empty/gone", {}, "no file or folder"),
        ("cut.ckpt", {}, "cut short"),
        ([checkpoints[0], "other.ckpt"], {}, "both of step 0"),
        ([checkpoints[0], "bare.pt"], {}, "nothing tells the step of bare.pt"),
        ("bare.pt", {}, "doesn't fit the TinyLM"),
        (checkpoints, {"module": None}, "weights but not the model"),
        (checkpoints, {"revisions": ["step1"]}, "Only a name on the hub"),
        (checkpoints, {"device": "gpu"}, "can't be used"),
    ]:
        with pytest.raises(SetupError, match=message):
            analyze(models, cheap(), **{"module": TinyLM} | options)
    with pytest.raises(SetupError, match="no validation data"):
        analyze(checkpoints, RankMe(), module=TinyLM)


def analyzed(models, **options):
    """Returns each model's step and name, in the order of their analysis."""
    history = analyze(models, RankMe(HeldOut(pairs(8, 1))), **options)
    return [(info.step, info.data["name"]) for info in history.info("model")]


@pytest.mark.slow
def test_folders_are_ordered_by_step_and_not_by_name():
    for name in ("step1000", "step200", "final", "iter_0000030"):
        gpt2().save_pretrained(Path("run", name))
    Path("run/final/trainer_state.json").write_text('{"global_step": 1500}')
    assert [step for step, _ in analyzed("run")] == [30, 200, 1000, 1500]
    shutil.copytree("run/step200", "tuned")
    shutil.copytree("run/step200", "base")
    assert analyzed(["tuned", "base"]) == [(0, "tuned"), (1, "base")]


def test_a_list_that_may_mean_something_else_gets_a_warning():
    for name, step in {"sft": 500, "dpo": 200, "dpo/checkpoint-100": 100}.items():
        gpt2().save_pretrained(name)
        Path(name, "trainer_state.json").write_text(json.dumps({"global_step": step}))
    with pytest.warns(MeasurementWarning, match=r"dpo is one model.*dpo/checkpoint-\*"):
        assert [step for step, _ in analyzed("dpo")] == [200]
    shutil.rmtree("dpo/checkpoint-100")
    with pytest.warns(MeasurementWarning, match="dpo at step 200, sft at step 500.*--steps"):
        analyzed(["sft", "dpo"])


def test_hub_revisions_are_matched_ordered_and_requested(monkeypatch):
    published = ["main", "step1000-tokens4B", "step512-tokens2B", "step20000-tokens84B"]
    branches = [SimpleNamespace(name=name) for name in published]
    references = SimpleNamespace(branches=branches, tags=[])
    monkeypatch.setattr("huggingface_hub.list_repo_refs", {"lab/lm": references}.get)
    (model := gpt2()).save_pretrained("served")
    asked = []

    def from_the_folder(load, name, revision, **options):
        asked.append(f"{name}@{revision}")
        return load("served", **options)

    for kind in (AutoConfig, type(model)):
        monkeypatch.setattr(kind, "from_pretrained", partial(from_the_folder, kind.from_pretrained))
    history = analyze("lab/lm", cheap(), revisions=["step*000-*", "step512-tokens2B"])
    assert history.series("rankme/val")[0] == [512, 1000, 20000]
    assert list(dict.fromkeys(asked)) == [f"lab/lm@{published[n]}" for n in (2, 1, 3)]
    with pytest.raises(SetupError, match="no revision like"):
        analyzed("lab/lm", revisions=["v*"])
    with pytest.raises(SetupError, match="counts its steps anew"):
        analyzed("lab/lm", revisions=["stage1-step900", "stage2-step100"])
