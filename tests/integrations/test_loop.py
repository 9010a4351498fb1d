"""The Monitor in a loop that is written by hand, with and without Fabric."""

import pytest
import torch
from kit import Classifier, blobs, loaders, reference_rankme, small_mlp
from lightning.fabric import Fabric
from lightning.fabric import loggers as fabric_loggers
from lightning.pytorch import loggers
from reporting.logger_files import tensorboard_events
from torch import nn
from torch.nn.functional import cross_entropy

from geomcallbacks import (
    Epochs,
    FreezeLayers,
    HeldOut,
    History,
    MeasurementWarning,
    Monitor,
    PhaseDetector,
    RankMe,
    SetupError,
    geometry_suite,
)

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")
VAL = blobs(70, 1)


def suite(every=2):
    return geometry_suite(HeldOut(VAL), every=every, strict=True)


def epoch(model, monitor, backward=torch.Tensor.backward):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in loaders()[0]:
        optimizer.zero_grad()
        backward(cross_entropy(model(x), y))
        optimizer.step()
        monitor.step()


@pytest.mark.slow
@pytest.mark.parametrize("package", [loggers, fabric_loggers])
def test_loggers_get_the_values_and_the_dashboard(package):
    model, board, table = small_mlp(), package.TensorBoardLogger("tb"), package.CSVLogger("csv")
    with Monitor(model, suite(), total_steps=6, loggers=[board, table]) as monitor:
        epoch(model, monitor)
    events, (steps, values) = tensorboard_events(board), monitor.history.series("rankme/val")
    assert [each.step for each in events.Scalars("rankme/val")] == steps == [0, 2, 4, 6]
    assert [each.value for each in events.Scalars("rankme/val")] == pytest.approx(values)
    assert "_timeline/val" in events.Tags()["images"]
    assert History.load(board.log_dir).entries == monitor.history.entries
    with open(f"{table.log_dir}/metrics.csv") as file:  # noqa: PTH123
        assert "rankme/val" in file.readline()


def test_the_detector_follows_the_loops_own_metric_and_asks_to_save_and_stop():
    detector = PhaseDetector(signal=None, behavior="val_acc", target=0.5, stop_on="acquired")
    flags = []
    with Monitor(small_mlp(), detector, total_steps=20) as monitor:
        for step in range(1, 21):
            monitor.step({"val_acc": torch.tensor(step / 10)})
            flags.append((monitor.should_save, monitor.should_stop))
            if monitor.should_stop:
                break
    assert flags == [(False, False)] * 6 + [(True, True)]
    assert [e.step for e in detector.events if e.kind == "acquired"] == [5]
    assert any(each.probability is not None for each in detector.forecasts)


@pytest.mark.slow
def test_epochs_are_counted_and_their_absence_is_noticed():
    model = small_mlp()
    with Monitor(model, suite(Epochs(2))) as monitor:
        for _ in range(5):
            epoch(model, monitor)
            monitor.end_epoch({"val_loss": 1.0})
    assert monitor.history.series("rankme/val")[0] == [0, 12, 24, 30]
    assert monitor.history.series("val_loss")[0] == [6, 12, 18, 24, 30]
    with pytest.warns(MeasurementWarning, match="end_epoch"), Monitor(model, suite(Epochs())) as m:
        epoch(model, m)


@pytest.mark.slow
def test_without_a_folder_the_state_holds_the_history(tmp_path):
    model = small_mlp()
    with Monitor(model, suite()) as first:
        epoch(model, first)
    assert not list(tmp_path.iterdir())
    with Monitor(model, suite(), dirpath="run") as second:
        second.load_state_dict(first.state_dict())
        epoch(model, second)
    assert History.load("run").series("rankme/val")[0] == [0, 2, 4, 6, 8, 10, 12]
    assert second.history.run == first.history.run


def test_an_error_in_the_loop_keeps_what_was_measured():
    model = small_mlp()
    with pytest.raises(KeyboardInterrupt), Monitor(model, suite(4), dirpath="run") as monitor:
        epoch(model, monitor)
        raise KeyboardInterrupt
    assert History.load("run").series("rankme/val")[0] == [0, 4]


def test_a_lazy_model_is_measured_from_its_first_step():
    model = nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, 3))
    with Monitor(model, suite()) as monitor:
        assert nn.parameter.is_lazy(model[0].weight)
        epoch(model, monitor)
    assert monitor.history.series("rankme/val")[0] == [1, 2, 4, 6]


def test_a_metric_that_is_no_number_costs_only_itself():
    with Monitor(small_mlp(), suite()) as monitor, pytest.warns(MeasurementWarning, match="'mode'"):
        monitor.step({"mode": "warm-up", "loss": 2})
    assert monitor.history.series("loss") == ([1], [2.0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Monitor(suite(), small_mlp()), "torch.nn.Module"),
        (lambda: Monitor(small_mlp(), geometry_suite()), r"HeldOut\(dataset\)"),
        (lambda: Monitor(small_mlp(), [RankMe]), "geometry_suite"),
        (lambda: Monitor(small_mlp(), FreezeLayers("0")), "need Lightning's Trainer"),
        (lambda: Monitor(small_mlp(), suite(), total_steps=0), "positive integer"),
        (lambda: Monitor(small_mlp(), suite(), loggers="runs"), "TensorBoardLogger"),
        (lambda: Monitor(small_mlp(), suite()).load_state_dict({"a": 1}), "state_dict"),
    ],
)
def test_mistakes_name_their_remedy(make, message):
    with pytest.raises(SetupError, match=message):
        make()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_fabrics_precision(precision):
    fabric, net = Fabric(accelerator="cpu", precision=precision), Classifier().net
    model = fabric.setup_module(net)
    with Monitor(model, suite()) as monitor:
        epoch(model, monitor, fabric.backward)
    expected = reference_rankme(net[:-1](VAL.tensors[0].to(net[0].weight.dtype)))
    tolerance = 1e-3 if precision == "bf16-mixed" else 1e-5
    assert monitor.history.last("rankme/val") == (6, pytest.approx(expected, tolerance))


@pytest.mark.slow
def test_fabric_saves_and_loads_a_monitor():
    fabric = Fabric(accelerator="cpu")
    model = fabric.setup_module(small_mlp())
    for resumes in (False, True):
        with Monitor(model, suite(3), dirpath="run") as monitor:
            state = {"model": model, "monitor": monitor}
            if resumes:
                fabric.load("last.ckpt", state)
            epoch(model, monitor, fabric.backward)
            fabric.save("last.ckpt", state)
    assert History.load("run").series("rankme/val")[0] == [0, 3, 6, 9, 12]


def test_a_bare_measure_in_fabric_is_told_the_line_to_write():
    fabric, model = Fabric(accelerator="cpu", callbacks=[RankMe()]), small_mlp()
    with pytest.raises(SetupError, match=r"with Monitor\(model, \[RankMe"):
        fabric.setup(model, torch.optim.SGD(model.parameters()))
