import json
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from integrations.lightning.freezing_models import make_batches, make_model, make_trainer
from torch import nn

from geomcallbacks import Epochs, Event, FreezeLayers, PhaseDetector, SetupError

ALL = list(range(8))


def fit(*callbacks, model=None, ckpt_path=None, **options):
    model = model or make_model()
    make_trainer(*callbacks, **options).fit(model, make_batches(), ckpt_path=ckpt_path)
    return model


class Announced(PhaseDetector):
    """Its events are scripted, by step."""

    def __init__(self, script):
        super().__init__(signal=None, behavior={"a": "a", "b": "b"})
        self.script = dict(script)

    def on_train_batch_end(self, trainer, *arguments):
        super().on_train_batch_end(trainer, *arguments)
        if (step := trainer.global_step) in self.script:
            self.history.add(Event(*self.script.pop(step), 0, step, ""))


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lbfgs"])
def test_frozen_means_unchanged_under_decay_and_momentum(package, optimizer):
    freeze = FreezeLayers("middle", start=2, until=6)
    model = fit(freeze, model=make_model(package, optimizer), package=package)
    assert model.moved("middle") == [0, 1, 6, 7]
    assert model.moved("first") == model.moved("head") == ALL
    assert not list(Path().rglob("*.jsonl"))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_rest_trains_as_it_would_with_requires_grad_off(precision):
    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "precision": precision}
    reference = make_model(optimizer="sgd")
    reference.middle[0].requires_grad_(False)
    fit(model=reference, **options)
    model = fit(FreezeLayers("middle.0"), model=make_model(optimizer="sgd"), **options)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_optimizer_moments_stand_still_and_nothing_is_left_behind():
    freeze = pickle.loads(pickle.dumps(FreezeLayers("head", start=3)))
    model = fit(freeze)
    [optimizer] = model.trainer.optimizers
    assert optimizer.state[model.head.weight]["step"] == 3
    assert not optimizer._optimizer_step_post_hooks and not freeze.frozen


def test_callbacks_ahead_of_it_see_the_frozen_statistics():
    seen = []

    class Watch(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append(int(module.middle[2].num_batches_tracked))

    fit(Watch(), FreezeLayers(nn.BatchNorm1d, start=2))
    assert seen == [1, *[2] * 7]


def test_manual_optimization_with_a_bare_optimizer():
    model = make_model()
    model.automatic_optimization, loss_of = False, model.training_step

    def step(batch):
        optimizer = model.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        model.manual_backward(loss_of(batch))
        optimizer.step()

    model.training_step = step
    fit(FreezeLayers("middle"), model=model, max_epochs=1)
    assert model.moved("first") and not model.moved("middle")


def test_epochs_and_several_windows():
    model = fit(
        FreezeLayers("first", start=Epochs(1), until=Epochs(2)),
        FreezeLayers("first", start=10),
        FreezeLayers("head", until=Epochs(2)),
        max_steps=12,
    )
    assert model.moved("first") == [0, 1, 2, 3, 8, 9]
    assert model.moved("head") == [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("head.bias", {"head.bias"}),
        ("*.0.weight", {"middle.0.weight"}),
        (["fir*", "head.weight"], {"first.weight", "first.bias", "head.weight"}),
        (
            nn.Linear,
            {f"{m}.{p}" for m in ("first", "middle.0", "head") for p in ("weight", "bias")},
        ),
    ],
)
def test_layers_are_names_globs_or_types(layers, expected):
    model = fit(FreezeLayers(layers), max_steps=2)
    assert {name for name, steps in model.changed.items() if not steps} == expected


@pytest.mark.slow
def test_a_compiled_layer_keeps_its_name():
    model = make_model()
    model.middle = torch.compile(model.middle, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        fit(FreezeLayers("middle.0"), model=model)
    assert model.moved("middle.2") == ALL and not model.moved("middle.0")


@pytest.mark.parametrize("stop", [1, 4, 7])
def test_a_resumed_run_keeps_the_window(stop):
    fit(FreezeLayers("middle", start=2, until=6), max_steps=stop).trainer.save_checkpoint("a.ckpt")
    model = fit(FreezeLayers("middle", start=2, until=6), ckpt_path="a.ckpt")
    assert model.moved("middle") == [step for step in (1, 6, 7) if step >= stop]


SCRIPT = {1: ("recovery", "a"), 2: ("relapse", "b"), 4: ("relapse", "a"), 5: ("recovery", "b")}


@pytest.mark.parametrize(
    ("window", "moved"),
    [
        ({"start": "relapse", "until": "recovery"}, [0, 1, 5, 6, 7]),
        ({"start": "relapse", "until": "recovery", "group": "a"}, [0, 1, 2, 3]),
        ({"until": "relapse"}, [2, 3, 4, 5, 6, 7]),
        ({"start": 3, "until": "relapse"}, ALL),
        ({"start": "acquired"}, ALL),
    ],
)
def test_events_open_and_close_the_window(window, moved):
    assert fit(FreezeLayers("middle", **window), Announced(SCRIPT)).moved("middle") == moved


def test_an_event_outlives_a_lost_history_but_not_a_new_run():
    freeze = FreezeLayers("middle", start="relapse")
    fit(Announced(SCRIPT), freeze, max_steps=4).trainer.save_checkpoint("a.ckpt")
    state = torch.load("a.ckpt", weights_only=True)["callbacks"]
    assert list(json.loads(json.dumps(state)).values()) == [{"start": 2}]
    Path("geometry.jsonl").unlink()
    with pytest.warns(UserWarning, match="gone"):
        model = fit(Announced({}), FreezeLayers("middle", start="relapse"), ckpt_path="a.ckpt")
    assert model.moved("first") and not model.moved("middle")
    assert fit(Announced({}), freeze).moved("middle") == ALL


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [FreezeLayers("midle", start=100)], "Did you mean 'middle'"),
        (lambda: [FreezeLayers(nn.Tanh)], "no parameters or buffers"),
        (lambda: [FreezeLayers([])], "takes names"),
        (lambda: [FreezeLayers(nn.Linear(1, 1))], "takes names"),
        (lambda: [FreezeLayers("head", start=-1)], "start must be"),
        (lambda: [FreezeLayers("head", start="colapse")], "Did you mean 'collapse'"),
        (lambda: [FreezeLayers("head", start=5, until=5)], "Nothing would be frozen"),
        (lambda: [FreezeLayers("head", start=Epochs(2), until=Epochs(1))], "Nothing would"),
        (lambda: [FreezeLayers("head", group="a")], "neither start nor until"),
        (lambda: [FreezeLayers("head", start="collapse")], "nothing detects any"),
        (lambda: [FreezeLayers("head", start="collapse", group="c"), Announced({})], "group 'c'"),
    ],
)
def test_mistakes_are_explained_before_the_first_step(make, message):
    model = make_model()
    with pytest.raises(SetupError, match=message):
        fit(*make(), model=model)
    assert not model.moved("")
