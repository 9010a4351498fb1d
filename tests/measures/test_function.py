import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from measures.lm_kit import Wrapped, fit, same_weights
from torch import nn

from geomcallbacks import HeldOut, History, Measure, MeasurementWarning, SetupError
from geomcallbacks.functional import Estimate

X = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))


def model():
    torch.manual_seed(0)
    return Wrapped(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)), X)


def test_records_numbers_notes_and_curves_for_each_group():
    def function(net, batches):
        outputs = torch.cat([net(batch) for batch in batches])
        return {
            "mean": outputs.mean(),
            "size/batches": len(batches),
            "doubted": Estimate(1.5, "a guess"),
            "profile": {"unit": range(4), "mean": outputs.mean(0)},
        }

    data = HeldOut(groups={"a": X, "b": X[:3]}, batch_size=4, model="net")
    measure = Measure(data, function=function, metrics=["mean", "size/batches", "doubted"], every=2)
    module = model()
    trainer = fit(module, [measure], steps=3, logger=CSVLogger("logs"))

    history, expected = History.load("logs"), module.net.eval()(X).detach()
    assert history.series("size/a/batches") == ([0, 2, 3], [3, 3, 3])
    assert history.last("size/b/batches") == (3, 1)
    assert history.last("mean/a")[1] == pytest.approx(float(expected.mean()), abs=1e-6)
    assert history.notes("doubted/b")[3] == "a guess"
    profile = history.curves("profile/a")[-1].columns["mean"]
    assert profile == pytest.approx(expected.mean(0).tolist(), abs=1e-4)
    assert "mean/a" in trainer.callback_metrics


def test_nothing_that_the_function_does_reaches_training():
    def vandal(net, batches):
        net.train()
        net[0].weight.zero_()
        net[0].register_forward_hook(lambda *call: call[2] * 2)
        with torch.enable_grad():
            net(batches[0].add_(1)).sum().backward()
        return {"seen": batches[0].mean() + 0 * torch.rand(())}

    measure = Measure(HeldOut(X, model="net"), function=vandal, metrics="seen", every=1)
    measured = fit(model(), [measure], steps=3).lightning_module
    assert same_weights(measured, fit(model(), steps=3).lightning_module)
    assert len(set(measure.history.series("seen/val")[1])) == 1


def test_a_later_error_is_a_gap_with_its_reason():
    values = iter([1.0, None, 3.0])
    measure = Measure(
        HeldOut(X, model="net"), function=lambda *_: {"x": -next(values)}, metrics="x", every=1
    )
    with pytest.warns(MeasurementWarning, match="Measure\\(x\\) failed"):
        fit(model(), [measure], steps=2)
    assert measure.history.series("x/val") == ([0, 2], [-1, -3])
    assert "TypeError" in measure.history.notes("x/val")[1]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (1.0, "must return a mapping"),
        ({"y": 1.0}, r"numbers for \['y'\], but metrics is \['x'\]"),
        ({"x": torch.ones(2)}, "must be one number"),
        ({"x": "1"}, "must be one number"),
    ],
)
def test_a_wrong_result_is_an_error_before_training(returned, message):
    measure = Measure(HeldOut(X, model="net"), function=lambda *_: returned, metrics=["x"])
    with pytest.raises(SetupError, match=message):
        fit(model(), [measure])


@pytest.mark.parametrize(("function", "metrics"), [(1, "x"), (max, []), (max, ["x/"]), (max, 3)])
def test_bad_arguments(function, metrics):
    with pytest.raises(SetupError):
        Measure(function=function, metrics=metrics)
