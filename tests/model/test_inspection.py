"""What the user's step confirms is used, the rest is flagged, and running it harms nothing."""

import csv
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from kit import Classifier, blobs, fit, last, loaders, needs, small_mlp
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import average_precision_score, r2_score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import DistilBertConfig, DistilBertForMaskedLM

import geomcallbacks as g
from geomcallbacks import HeldOut, MeasurementWarning

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")
X, Y = blobs(96).tensors
CALLS = []


class Stepping(pl.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        return self.loss(self, *batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def train(net, loss, tensors, callbacks, **options):
    torch.manual_seed(0)
    module = Stepping(net(), loss)
    fit(callbacks, module, [DataLoader(TensorDataset(*tensors), 16)], **options)
    return module.eval(), callbacks[0].history


def narrow(outputs=1):
    return nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, outputs))


def top_eigenvalue(module, loss):
    names, weights = zip(*module.named_parameters(), strict=True)

    def of_vector(vector):
        parts = vector.split([each.numel() for each in weights])
        values = {n: part.view_as(w) for n, part, w in zip(names, parts, weights, strict=True)}
        return loss(lambda x: torch.func.functional_call(module, values, x.double()))

    vector = nn.utils.parameters_to_vector(weights).detach().double()
    return float(torch.linalg.eigvalsh(torch.autograd.functional.hessian(of_vector, vector))[-1])


def binary(model, x, y):
    logits = model(x).squeeze(1)
    return functional.binary_cross_entropy_with_logits(logits, y.to(logits))


@pytest.mark.slow
def test_float_labels_get_an_accuracy_and_the_hessian_of_the_steps_loss():
    labels = (Y == 0).float()
    held_out = HeldOut((X, labels))
    callbacks = [g.TaskAccuracy(held_out, every=99), g.HessianSpectrum(held_out, every=99)]
    module, history = train(narrow, binary, (X, labels), callbacks)
    odds = module(X).detach().squeeze(1)
    expected = {
        "heldout_accuracy": float(((odds > 0) == labels).float().mean()),
        "heldout_average_precision": average_precision_score(labels, odds),
        "heldout_average_precision_chance": 1 / 3,
        "heldout_r2": r2_score(labels, odds.sigmoid()),
        "hessian_top": top_eigenvalue(module, lambda model: binary(model, X, labels)),
    }
    assert {k: last(history, f"{k}/val") for k in expected} == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_the_detector_follows_average_precision_where_a_class_is_rare(capsys):
    rare = (X[:, 0] > X[:, 0].quantile(0.93)).float()
    train(narrow, binary, (X, rare), g.geometry_suite(HeldOut((X, rare))))
    assert "follows rankme and heldout_average_precision" in capsys.readouterr().out
    suite = [*g.geometry_suite(HeldOut((X, rare))), g.PhaseDetector(target=0.99)]
    train(narrow, binary, (X, rare), suite)
    assert "follows rankme and heldout_accuracy" in capsys.readouterr().out


def in_pieces(model, tokens, targets):
    pieces = zip(tokens.split(5), targets.split(5), strict=True)
    losses = (functional.cross_entropy(model(a).mT, b, reduction="sum") for a, b in pieces)
    return sum(losses) / (targets >= 0).sum()


@pytest.mark.slow
def test_a_loss_that_matches_other_targets_once_by_chance_is_no_evidence():
    for seed in range(12):
        torch.manual_seed(seed)
        tokens, targets = torch.randint(6, (2, 16, 2000))  # many, so that all means are alike
        batch = tokens, targets.masked_fill(tokens == 0, -100)
        module = Stepping(nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6)), in_pieces)
        with g.Monitor(module, g.TaskAccuracy(HeldOut(batch))) as monitor:
            [facts] = monitor.history.info("inferred")[0].data["held_out"]
        assert (facts["targets"], facts["loss"]) == ("classes from batch[1]", "cross-entropy")


@pytest.mark.slow
def test_groups_that_look_alike_each_get_the_loss_that_the_step_gives_them():
    def by_task(model, x, y, task):
        return (functional.l1_loss if task[0] else functional.mse_loss)(model(x), y)

    y, tasks = X[:, :1] ** 2, {"squared": torch.zeros(96), "absolute": torch.ones(96)}
    held_out = HeldOut(groups={name: (X, y, task) for name, task in tasks.items()})
    module, history = train(narrow, by_task, (X, y, tasks["squared"]), [g.TaskAccuracy(held_out)])
    for name, task in tasks.items():
        expected = by_task(module, X, y, task).item()
        assert last(history, f"heldout_loss/{name}") == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_an_unconfirmed_accuracy_has_a_note_and_one_warning_and_stops_nothing():
    def pulls_classes_together(model, x, y):
        distances = torch.cdist(z := model(x), z.detach())
        return torch.where(y[:, None] == y, distances, (3 - distances).relu()).mean()

    detector = g.PhaseDetector(target=0.01, stop_on="acquired")
    suite = [*g.geometry_suite(HeldOut((X, Y), targets=lambda b: b[1]), every=1), detector]
    with pytest.warns(MeasurementWarning) as caught:
        module, history = train(lambda: narrow(3), pulls_classes_together, (X, Y), suite)
    [said] = [str(each.message) for each in caught if each.category is MeasurementWarning]
    assert "isn't seen to reward" in said and "labels=lambda batch" in said
    assert len(history.notes("heldout_accuracy/val")) == 9 and not history.notes("rankme/val")
    assert module.global_step == 8 and not detector.forecasts
    replayed = g.replay(history, behavior="heldout_accuracy", target=0.01)
    assert "acquired" not in [event.kind for event in (*history.events, *replayed.events)]


def test_labels_that_the_step_never_gives_the_model_are_not_its_input():
    class Timed(Stepping):
        def forward(self, x, t):
            return self.net(x + t[:, None])

    module = Timed(narrow(8), lambda model, x, _: model(x, torch.rand(len(x))).square().mean())
    ranks = []
    for labels in (Y, 100 * Y):
        with g.Monitor(module, g.RankMe(HeldOut((X, labels)))) as monitor:
            ranks.append(last(monitor.history, "rankme/val"))
    assert ranks[0] == ranks[1]


@pytest.mark.slow
def test_a_loss_with_noise_is_the_steps_own_and_the_same_at_equal_weights():
    class Frozen(Stepping):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def denoising(model, x, _):
        return functional.mse_loss(model(x + (noise := torch.randn_like(x))), noise)

    measure = g.TaskAccuracy(HeldOut(blobs(2000), size=2000, loss="training_step"), every=4)
    fit([measure], module := Frozen(narrow(8), denoising))
    first, *others = measure.history.series("heldout_loss/val")[1]
    assert others == [first, first] and "heldout_accuracy/val" not in measure.history
    assert first == pytest.approx(denoising(module, *blobs(20000).tensors).item(), rel=0.04)


@pytest.mark.slow
def test_a_masked_language_model_that_sees_its_answers_is_flagged():
    config = DistilBertConfig(vocab_size=12, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    model, tokens = DistilBertForMaskedLM(config), torch.randint(1, 12, (32, 6))
    labels = tokens.masked_fill(torch.arange(6) < 4, -100)
    with pytest.warns(MeasurementWarning, match="inputs hold the tokens that it is asked for"):
        seen = g.analyze(model, g.TaskAccuracy(HeldOut({"input_ids": tokens, "labels": labels})))
    hidden = {"input_ids": tokens.masked_fill(labels >= 0, 0), "labels": labels}
    assert seen.notes("heldout_accuracy/val")
    assert not g.analyze(model, g.TaskAccuracy(HeldOut(hidden))).notes("heldout_accuracy/val")


class Busy(Classifier):
    """Its step does all that steps do besides computing a loss."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), small_mlp()))
        self.automatic_optimization, self.losses = False, []
        self.register_buffer("queue", torch.zeros(3))

    def training_step(self, batch, _):
        CALLS.append(self.global_step)
        with torch.no_grad():
            self.net[2][0].weight.clamp_(-0.3, 0.3)
        logits = self(batch[0] + torch.randn(8) / 10)
        loss = functional.cross_entropy(logits, batch[1]) + logits.square().mean() / 10
        self.queue.lerp_(logits.detach().mean(0), 0.5)
        self.losses.append(loss.item())
        self.log("loss", loss)
        self.logger.log_metrics({"direct": loss.item()}, self.global_step)
        print("stepped")
        self.lr_schedulers().step()
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("loss", [None, "training_step"])
def test_running_the_users_step_leaves_no_trace(loss, tmp_path, capsys):
    def outcome(callbacks, name):
        CALLS.clear()
        logger = CSVLogger(tmp_path, name)
        trainer = fit(callbacks, module := Busy(), loaders()[:1], logger=logger)
        direct = [row["direct"] for row in read_rows(logger) if row["direct"]]
        rate, printed = trainer.optimizers[0].param_groups[0]["lr"], capsys.readouterr().out
        tensors = [each.tolist() for each in (*module.state_dict().values(), torch.rand(1))]
        return tensors, module.losses, list(CALLS), direct, rate, printed.count("stepped")

    suite = g.geometry_suite(HeldOut(blobs(40, 1), loss=loss), every=3)
    assert outcome(suite, "measured") == outcome([], "alone")
    assert len(suite[0].history.series("heldout_loss/val")[0]) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "backward",
    [torch.Tensor.backward, pytest.param(torch.autograd.backward, marks=needs(torch="2.13"))],
)
def test_a_step_that_calls_backward_itself_ends_there(backward):
    def penalised(logits, labels):
        return functional.cross_entropy(logits, labels) + logits.square().mean() / 10

    class Manual(Classifier):
        def training_step(self, batch, _):
            self.optimizers().zero_grad()
            backward(penalised(self(batch[0]), batch[1]))
            self.optimizers().step()

    module, accuracy = Manual(), g.TaskAccuracy(HeldOut(blobs()), strict=True)
    module.automatic_optimization = False
    fit([accuracy], module, loaders()[:1])
    expected = penalised(module(X), Y).item()
    assert last(accuracy.history, "heldout_loss/val") == pytest.approx(expected, rel=1e-5)


def read_rows(logger):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_list_of_examples_and_the_loops_own_data_can_be_groups():
    groups = {"listed": list(X), "stacked": X, "seen": "train", "unseen": None}
    measure = g.RankMe(HeldOut(groups=groups), every=99)
    fit([measure])
    ranks = {name: last(measure.history, f"rankme/{name}") for name in groups}
    assert ranks["listed"] == pytest.approx(ranks["stacked"]) == ranks["seen"] != ranks["unseen"]


@pytest.mark.slow
def test_analyze_leaves_the_history_of_callbacks_that_have_trained():
    trainer = fit(suite := g.geometry_suite(HeldOut((X, Y)), every=4))
    history = g.analyze(trainer.lightning_module, suite)
    assert history.series("rankme/val")[0] == [0]
    assert [each.history.series("rankme/val")[0] for each in suite] == [[0, 4, 8]] * len(suite)


def focal(logits, y):
    each = functional.cross_entropy(logits, y, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def divergence(logits, y):
    return functional.kl_div(logits.log_softmax(1), y, reduction="batchmean")


class Headed(Stepping):
    def __init__(self, net, loss):
        super().__init__(net, loss)
        self.head = nn.Linear(3, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logits_of", "loss", "y"),
    [
        (lambda model, x: model.head(model(x)), functional.cross_entropy, Y),
        (lambda model, x: model.head(model(x)), focal, Y),
        (lambda model, x: model(x / 9 - 1), functional.cross_entropy, Y),
        (lambda model, x: model(x), functional.multi_margin_loss, Y),
        (lambda model, x: model(x), divergence, X[:, :3].softmax(1)),
    ],
    ids=["head", "head and focal", "scaled inputs", "hinge", "soft labels"],
)
def test_the_logits_that_the_step_trains_are_those_that_are_scored(logits_of, loss, y):
    torch.manual_seed(0)
    module = Headed(narrow(3), lambda model, x, y: loss(logits_of(model, x), y))
    measure = g.TaskAccuracy(HeldOut((X, y)))
    fit([measure], module, [DataLoader(TensorDataset(X, y), 16)])
    logits, classes = logits_of(module, X), y.argmax(1) if y.ndim > 1 else y
    expected = [(logits.argmax(1) == classes).float().mean().item(), loss(logits, y).item()]
    found = [last(measure.history, f"heldout_{name}/val") for name in ("accuracy", "loss")]
    assert found == pytest.approx(expected, rel=1e-5)


def test_one_target_for_a_sequence_is_scored_where_the_step_reads_it():
    tokens = torch.randint(6, (64, 6), generator=torch.Generator().manual_seed(0))
    module, history = train(
        lambda: nn.Sequential(nn.Embedding(6, 6), nn.Linear(6, 6)),
        lambda model, x, y: functional.cross_entropy(model(x)[:, -1], y),
        batch := (tokens, tokens[:, -1]),
        [g.TaskAccuracy(HeldOut(batch))],
    )
    expected = (module(tokens)[:, -1].argmax(1) == batch[1]).float().mean()
    assert last(history, "heldout_accuracy/val") == pytest.approx(expected)


def test_noise_is_not_mistaken_for_data_that_was_made_with_the_same_seed():
    torch.manual_seed(0)
    data = (torch.randn(32, 8),)

    def denoising(model, x):
        return functional.mse_loss(model(x + (noise := torch.randn_like(x))), noise)

    suite = g.geometry_suite(HeldOut(data))
    history = train(lambda: narrow(8), denoising, data, suite)[1]
    assert "heldout_loss/val" in history and "heldout_r2/val" not in history


@pytest.mark.slow
@pytest.mark.parametrize("rows", [lambda: torch.randint(96, (16,)), lambda: slice(16)])
def test_a_step_that_fetches_its_own_data_is_not_followed(rows):
    def own_data(model, *_):
        chosen = rows()
        return functional.cross_entropy(model(X[chosen]), Y[chosen])

    x, y = blobs(32, 1).tensors
    measure = g.TaskAccuracy(HeldOut((x, y), batch_size=16))
    module, history = train(lambda: narrow(3), own_data, (X, Y), [measure])
    expected = functional.cross_entropy(module(x), y).item()
    assert last(history, "heldout_loss/val") == pytest.approx(expected, rel=1e-5)
