"""The one line on the shapes of real libraries' models, against values worked out by hand."""

from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from kit import blobs, fit, last, reference_rankme, small_mlp
from lightning.pytorch.utilities import CombinedLoader
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AUROC, F1Score, MetricCollection

import geomcallbacks as g

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")
X, Y = blobs(64).tensors


class Module(pl.LightningModule):
    """Both steps compute ``loss(self, *batch)``, unless there is a ``validate``."""

    def __init__(self, loss, validate=None, **parts):
        super().__init__()
        self.loss, self.validate = loss, validate
        for name, part in parts.items():
            setattr(self, name, part)

    def training_step(self, batch, _):
        return self.loss(self, *batch)

    def validation_step(self, batch, _):
        if self.validate:
            return self.validate(self, *batch)
        return self.log("val_loss", self.loss(self, *batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class WithoutValidation(Module):
    validation_step = None

    def forward(self, x):
        return self.net(x)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def measured(module, *tensors, more=(), held_out=None, size=16, **options):
    suite = g.geometry_suite(held_out, every=4, strict=True)
    loader = DataLoader(TensorDataset(*tensors), size)
    fit([*suite, *more], module, (loader, loader), **options)
    module.eval().requires_grad_(False)
    return suite[0].history


def facts(history):
    return history.info("inferred")[0].data["held_out"][0]


def kinds(history):
    return [event.kind for event in history.events]


def close(expected):
    return pytest.approx(float(expected), rel=1e-4)


def classify(m, x, y):
    return F.cross_entropy(m.net(x), y)


@pytest.mark.slow
def test_what_the_step_logs_is_recorded_and_followed_at_every_measurement():
    def validate(m, x, y):
        m.log("val/margin", (logits := m.net(x)).amax(1).mean(), batch_size=len(x))
        m.scores.update(logits.softmax(1), y)
        m.log_dict(m.scores)
        m.log("val_count", float(len(x)), reduce_fx="sum")

    scores = MetricCollection(
        {"val_f1": F1Score("multiclass", num_classes=3, average="macro")}
        | {"val_auroc": AUROC("multiclass", num_classes=3)}
    )
    module = Module(classify, validate, net=small_mlp(), scores=scores)
    detector = g.PhaseDetector(behavior="val_f1", target=0.999)
    history = measured(module, X, Y, more=[detector], size=24, limit_val_batches=0)
    logits = module.net(X)
    assert last(history, "val/margin/val") == close(logits.amax(1).mean())
    assert last(history, "val_f1/val") == close(f1_score(Y, logits.argmax(1), average="macro"))
    auroc = roc_auc_score(Y, logits.softmax(1), multi_class="ovr")
    assert last(history, "val_auroc/val") == close(auroc)
    assert [each.step for each in detector.forecasts] == history.series("rankme/val")[0]
    assert "val_count/val" not in history and not scores["val_f1"].update_called


def test_the_step_runs_once_for_each_batch():
    module, calls = Module(classify, net=small_mlp()), mock.Mock(return_value=None)
    with g.Monitor(module, g.geometry_suite(g.HeldOut((X, Y), batch_size=16), every=1)) as monitor:
        module.net[0].register_forward_hook(calls)
        monitor.step()
        assert calls.call_count == 4


@pytest.mark.slow
def test_an_accuracy_that_disagrees_with_the_steps_raises_no_event():
    def validate(m, x, y):
        m.log("val_acc", (m.net(x).argmin(1) == y).float().mean())

    detector = g.PhaseDetector(target=0.5, patience=1)
    with pytest.warns(g.MeasurementWarning, match="behavior='val_acc'"):
        history = measured(Module(classify, validate, net=small_mlp()), X, Y, more=[detector])
    assert last(history, "heldout_accuracy/val") > 0.5
    assert "acquired" not in kinds(history) + kinds(g.replay(history))


@pytest.mark.slow
def test_a_decoder_is_scored_as_validation_runs_it():
    def decode(m, answer, is_forced):
        state, token, scores = torch.zeros(len(answer), 16), answer[:, 0] * 0, []
        for place in range(answer.shape[1]):
            state = m.cell(m.embed(token), state)
            scores.append(m.head(state))
            token = answer[:, place] if is_forced else scores[-1].argmax(1)
        return torch.stack(scores, 2)

    class Decoder(Module):
        forward = decode

    def validate(m, answer):
        m.log("val_loss", F.cross_entropy(m(answer, False), answer))

    parts = {"embed": nn.Embedding(6, 8), "cell": nn.GRUCell(8, 16), "head": nn.Linear(16, 6)}
    module = Decoder(lambda m, y: F.cross_entropy(m(y, True), y), validate, **parts)
    history = measured(module, answers := (torch.randint(6, (64, 1)) + torch.arange(4)) % 6)
    expected = (module(answers, False).argmax(1) == answers).float().mean()
    assert last(history, "heldout_accuracy/val") == close(expected)


@pytest.mark.slow
def test_a_validation_step_that_samples_gives_way_to_the_training_step():
    def sample(m, x, y):
        for _ in range(50):
            m.net(x)

    history = measured(module := Module(classify, sample, net=small_mlp()), X, Y)
    assert facts(history)["forward"] == "training_step"
    assert last(history, "heldout_loss/val") == close(classify(module, X, Y))


@pytest.mark.slow
def test_the_modules_own_hooks_set_its_modes_and_make_what_the_step_needs():
    class ToUnits(nn.Module):
        def forward(self, x):
            return x if self.training else 100 + 5 * x

    class Regressor(Module):
        def on_train_start(self):
            self.scale = 2.0

        def on_validation_model_eval(self):
            self.eval()
            self.net[-1].train()

    def loss(m, x, y):
        return m.scale * F.mse_loss(m.net(x), y)

    module = Regressor(loss, net=nn.Sequential(*small_mlp(), ToUnits()))
    history = measured(module, X, X[:, :3], num_sanity_val_steps=0)
    made = module.net[:-1](X)
    assert last(history, "heldout_loss/val") == close(2 * F.mse_loss(made, X[:, :3]))
    expected = r2_score(X[:, :3], made, multioutput="variance_weighted")
    assert last(history, "heldout_r2/val") == close(expected)


@pytest.mark.slow
def test_a_loss_that_comes_only_in_training_mode():
    class Detector(nn.Sequential):
        def forward(self, x, y=None):
            logits = super().forward(x)
            return {"classes": F.cross_entropy(logits, y)} if self.training else [logits]

    def loss(m, x, y):
        return sum(m.net(x, y).values())

    module = Module(loss, lambda m, x, _: m.net(x), net=Detector(*small_mlp()))
    history = measured(module, X, Y)
    assert last(history, "heldout_loss/val") == close(F.cross_entropy(module.net(X)[0], Y))


@pytest.mark.slow
def test_validation_has_a_mask_of_its_own():
    def loss(m, x, y, mask, _):
        return F.cross_entropy(m.net(x)[mask], y[mask])

    def validate(m, x, y, _, mask):
        m.log("val_hits", (m.net(x)[mask].argmax(1) == y[mask]).sum().float())

    is_train = torch.arange(64) % 4 > 0
    history = measured(module := Module(loss, validate, net=small_mlp()), X, Y, is_train, ~is_train)
    assert last(history, "heldout_loss/val") == close(loss(module, X, Y, ~is_train, None))


@pytest.mark.slow
def test_a_combined_loader_gives_the_step_all_its_batches():
    class Both(Module):
        def training_step(self, batch, _):
            return sum(classify(self, *each) for each in batch.values())

        validation_step = training_step

    def loaders():
        return {"a": DataLoader(blobs(64), 16), "b": DataLoader(blobs(64, 1), 16)}

    module, suite = Both(None, net=small_mlp()), g.geometry_suite(strict=True)
    fit(suite, module, (loaders(), CombinedLoader(loaders(), "max_size_cycle")))
    expected = classify(module, X, Y) + classify(module, *blobs(64, 1).tensors)
    assert last(suite[0].history, "heldout_loss/val") == close(expected.detach())


@pytest.mark.slow
def test_a_tensor_subclass_is_never_sliced():
    class Tagged(torch.Tensor):
        def __deepcopy__(self, memo):
            return self.clone()

        def __getitem__(self, _):
            raise IndexError("there are no records for those examples")

    def collate(examples):
        x, y = map(torch.stack, zip(*examples, strict=True))
        return x.as_subclass(Tagged), y

    module = Module(lambda *given: classify(*given).as_subclass(torch.Tensor), net=small_mlp())
    suite = g.geometry_suite(strict=True)
    fit(suite, module, [DataLoader(blobs(64), 16, collate_fn=collate)] * 2)
    assert last(suite[0].history, "rankme/val") == close(reference_rankme(module.net[:4](X)))


@pytest.mark.slow
def test_augmentation_in_the_training_step_is_left_out_of_the_accuracy():
    def loss(m, x, y):
        logits = m(0.2 * x + 0.8 * x[(order := torch.randperm(len(x)))])
        return 0.2 * F.cross_entropy(logits, y) + 0.8 * F.cross_entropy(logits, y[order])

    module, suite = WithoutValidation(loss, net=small_mlp()), g.geometry_suite(g.HeldOut((X, Y)))
    fit(suite, module, [DataLoader(blobs(), 16)])
    expected = (module(X).argmax(1) == Y).float().mean()
    assert last(suite[0].history, "heldout_accuracy/val") == close(expected)


def convolutions(outputs):
    def block(width):
        return nn.Sequential(nn.Conv2d(width, 8, 3, padding=1), nn.InstanceNorm2d(8), nn.Tanh())

    return nn.Sequential(block(1), block(8), nn.Conv2d(8, outputs, 1))


@pytest.mark.slow
@pytest.mark.parametrize("classes", [1, 2])
def test_masks_under_a_dice_loss_get_an_accuracy_and_a_rank_of_pixels(classes):
    def dice(m, images, masks):
        logits = m.net(images)
        p = logits.sigmoid() if classes == 1 else logits.softmax(1)[:, 1:]
        return 1 - 2 * (p * masks).sum() / (p.sum() + masks.sum())

    images, module = torch.randn(32, 1, 6, 6), Module(dice, net=convolutions(classes))
    history = measured(module, images, masks := (images > 0).float())
    answers = F.pad(module.net(images), (0, 0, 0, 0, 2 - classes, 0)).argmax(1, keepdim=True)
    assert last(history, "heldout_accuracy/val") == close((answers == masks).float().mean())
    rows = module.net[:2](images).movedim(1, -1).flatten(0, 2)
    assert last(history, "rankme/val") == close(reference_rankme(rows))


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0, 0.1])
def test_logits_of_a_lower_resolution_are_scored_at_the_masks(penalty):
    def logits_of(m, images):
        return F.interpolate(m.net(images), 8, mode="bilinear")

    class Inner(nn.Sequential):
        def forward(self, images):
            return super().forward(F.avg_pool2d(images, 2))

    def loss(m, images, masks):
        return F.cross_entropy(logits_of(m, images), masks) + penalty * m.net[2].bias.sum()

    images, module = torch.randn(32, 1, 8, 8), Module(loss, net=Inner(*convolutions(3)))
    history = measured(module, images, masks := (images[:, 0] > 0).long())
    expected = (logits_of(module, images).argmax(1) == masks).float().mean()
    assert last(history, "heldout_accuracy/val") == close(expected)


@pytest.mark.slow
def test_a_span_is_right_only_if_both_its_ends_are():
    class Reader(nn.Sequential):
        def forward(self, tokens):
            return super().forward(tokens).unbind(-1)

    def loss(m, tokens, start, end):
        return sum(map(F.cross_entropy, m.net(tokens), (start, end))) / 2

    ends = torch.stack([torch.randint(2, (64,)), torch.randint(2, 4, (64,))], 1)
    tokens = torch.randint(1, 6, (64, 4)).scatter(1, ends[:, :1], 0)
    module = Module(loss, net=Reader(nn.Embedding(6, 8), nn.Linear(8, 2)))
    history = measured(module, tokens, *ends.T, max_steps=40)
    right = torch.stack(module.net(tokens), 1).argmax(-1) == ends
    assert last(history, "heldout_accuracy/val") == close(right.all(1).float().mean())
    assert right[:, 0].float().mean() > right.all(1).float().mean() + 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outputs", "loss", "is_scored"),
    [
        (4, lambda made, real: ((made - real).abs() / (made.abs() + real.abs())).mean(), True),
        (4, lambda made, real: (made.log() - real / 17).square().mean(), False),
        (8, lambda made, real: (made.view(-1, 4, 2) - real[..., None]).relu().mean(), False),
    ],
    ids=["percentage error", "other units", "quantiles"],
)
def test_a_forecast_gets_its_score_or_none_and_is_no_embedding(outputs, loss, is_scored):
    class Forecaster(nn.Sequential):
        def forward(self, past):
            level = past.mean(1, keepdim=True)
            return level + super().forward(past - level)

    waves = 70 + 5 * torch.rand(64, 1) + torch.sin(6 * torch.rand(64, 1) + torch.arange(12) / 2)
    net = Forecaster(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))
    module = Module(lambda m, past, future: loss(m.net(past), future), net=net)
    history = measured(module, waves[:, :8], waves[:, 8:], max_steps=24)
    assert "embedding_spread/val" not in history and "degenerate" not in kinds(history)
    assert ("heldout_r2/val" in history) == is_scored
    if is_scored:
        expected = r2_score(waves[:, 8:], net(waves[:, :8]), multioutput="variance_weighted")
        assert last(history, "heldout_r2/val") == close(expected)


@pytest.mark.slow
def test_a_two_view_run_is_no_classifier_of_plain_labelled_examples():
    def loss(m, views, _):
        one, other = views
        return -F.cosine_similarity(m(one), m(other)).mean()

    views = [([x + torch.randn(8), x + torch.randn(8)], y) for x, y in blobs()]
    net = nn.Sequential(*small_mlp()[:4], nn.Linear(24, 6))
    suite = g.geometry_suite(g.HeldOut(blobs()), every=4)
    fit(suite, WithoutValidation(loss, net=net), [DataLoader(views, 32)], max_steps=60)
    history = suite[0].history
    assert "degenerate" in kinds(history) and "heldout_accuracy/val" not in history
    assert "probe_accuracy/val" in history


def test_a_denoiser_is_run_by_its_step():
    def loss(m, x):
        noise, time = torch.randn_like(x), torch.rand(len(x), 1)
        return F.mse_loss(m.net(torch.cat([x + time * noise, time], 1)), noise)

    net = nn.Sequential(nn.Linear(9, 16), nn.SiLU(), nn.Linear(16, 8))
    history = measured(module := Module(loss, net=net), blobs(512).tensors[0], size=128)
    assert facts(history)["RankMe"] == "net.2.input" and "heldout_r2/val" not in history
    expected = loss(module, blobs(20000).tensors[0]).item()
    assert last(history, "heldout_loss/val") == pytest.approx(expected, rel=0.06)


@pytest.mark.slow
def test_a_gan_trains_as_it_does_alone():
    class GAN(Module):
        validation_step = None

        def training_step(self, batch, _):
            fake = self.maker(torch.randn(len(batch[0]), 4))
            losses = (
                lambda: F.softplus(-self.judge(fake)).mean(),
                lambda: (F.softplus(self.judge(fake.detach())) - self.judge(batch[0])).mean(),
            )
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.maker, self.judge)]

    def weights(callbacks):
        torch.manual_seed(0)
        maker = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))
        module = GAN(None, maker=maker, judge=nn.Linear(8, 1))
        module.automatic_optimization = False
        return fit(callbacks, module, [DataLoader(blobs(), 16)]).model.state_dict()

    with pytest.warns(g.MeasurementWarning, match="ignores its batch"):
        torch.testing.assert_close(
            weights(suite := g.geometry_suite()), weights([]), rtol=0, atol=0
        )
    assert 1 < last(suite[0].history, "rankme/train") <= 16


@pytest.mark.slow
def test_the_default_layer_is_no_expert_and_no_auxiliary_branch():
    def loss(m, x, y):
        x = mixed = m.stem(x).relu()
        chosen = m.gate(x).argmax(1)
        for number, expert in enumerate(m.experts):
            [rows] = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, expert(x[rows]))
        return F.cross_entropy(m.head(mixed), y) + m.aside(x).square().mean() / 100

    def block():
        return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))

    parts = {"stem": nn.Linear(8, 16), "gate": nn.Linear(16, 3), "head": nn.Linear(16, 3)}
    experts, aside = nn.ModuleList(block() for _ in range(3)), nn.Sequential(block(), block())
    history = measured(Module(loss, **parts, experts=experts, aside=aside), X, Y)
    assert (
        facts(history)["RankMe"] == "head.input" and "experts" not in facts(history)["LinearProbe"]
    )


def test_the_default_layer_is_before_a_head_that_is_one_of_the_blocks():
    stages = nn.Sequential(nn.Linear(8, 16)), nn.Sequential(nn.ReLU(), nn.Linear(16, 1))
    net = nn.Sequential(nn.Sequential(*stages), nn.Softplus())
    history = measured(Module(lambda m, x, y: F.mse_loss(m.net(x), y), net=net), X, X[:, :1].abs())
    assert last(history, "rankme/val") == close(reference_rankme(stages[0](X).relu()))


@pytest.mark.slow
@pytest.mark.parametrize("has_step", [True, False])
def test_a_variational_autoencoder_is_read_in_its_encoder(has_step):
    class VAE(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.both = nn.Linear(8, 16), nn.Linear(16, 8)
            self.outer = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))

        def forward(self, x):
            mean, scale = self.both(self.inner(x).relu()).chunk(2, 1)
            return self.outer(mean + scale.exp() * torch.randn_like(mean))

    net = VAE()
    if has_step:
        history = measured(Module(lambda m, x: (m.net(x) - x).square().mean(), net=net), X)
    else:
        history = g.analyze(net, g.geometry_suite(g.HeldOut(X)))
    assert last(history, "rankme/val") == close(reference_rankme(net.inner(X).relu()))


@pytest.mark.slow
@pytest.mark.parametrize(("place", "pool"), [(0, "first"), (-1, "last")])
def test_the_default_pooling_is_what_the_head_reads(place, pool):
    def loss(m, tokens, y):
        return F.cross_entropy(m.head(m.blocks(m.embed(tokens))[:, place]), y)

    blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in "ab"))
    module = Module(loss, embed=nn.Embedding(9, 8), blocks=blocks, head=nn.Linear(8, 3))
    history = measured(module, tokens := torch.randint(9, (64, 5)), Y)
    assert facts(history)["RankMe"] == f"blocks.1; pool: {pool}"
    rows = blocks(module.embed(tokens))[:, place]
    assert last(history, "rankme/val") == close(reference_rankme(rows))


def two_nets(loss, validate=None):
    return Module(
        loss, validate, net=small_mlp(), other=nn.Sequential(small_mlp(), nn.Linear(3, 3))
    )


@pytest.mark.slow
def test_scores_that_the_step_adds_up_are_scored_as_their_sum():
    module = two_nets(lambda m, x, y: F.cross_entropy(m.net(x) - 3 * m.other(x), y))
    history = measured(module, X, Y, max_steps=2)
    expected = ((module.net(X) - 3 * module.other(X)).argmax(1) == Y).float().mean()
    assert last(history, "heldout_accuracy/val") == close(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: classify(m, x, y) + 0.4 * F.cross_entropy(m.other(x), y),
        lambda m, x, y: F.mse_loss(m.net(x), torch.no_grad()(m.other)(x)),
        lambda m, x, y: 0 * m.net(x + 9).sum().item() + classify(m, x, y),
    ],
    ids=["auxiliary head", "teacher", "another pass first"],
)
def test_the_layers_are_those_of_the_call_that_is_trained(loss):
    history = measured(module := two_nets(loss), X, Y)
    assert last(history, "rankme/val") == close(reference_rankme(module.net[:4](X)))


def test_a_step_that_changes_its_calls_leaves_gaps():
    def validate(m, x, y):
        if m.global_step:
            m.net(x + 9)
        m.log("val_loss", classify(m, x, y))

    with pytest.raises(g.MeasurementError, match="no longer calls the model"):
        measured(Module(classify, validate, net=small_mlp()), X, Y)


@pytest.mark.slow
def test_each_loader_has_its_index_and_what_the_epochs_start_makes():
    class Domains(Module):
        def on_validation_epoch_start(self):
            self.seen = []

        def validation_step(self, batch, _, dataloader_idx):
            self.seen.append(dataloader_idx)
            self.log("val_loss", (1 + dataloader_idx) * classify(self, *batch))

    module, suite = Domains(classify, net=small_mlp()), g.geometry_suite(strict=True)
    fit(suite, module, (loader := DataLoader(blobs(64), 16), [loader] * 2), num_sanity_val_steps=0)
    assert last(suite[0].history, "heldout_loss/val1") == close(2 * classify(module, X, Y).detach())


@pytest.mark.slow
def test_a_step_that_writes_to_the_optimizers_weights_changes_nothing():
    def validate(m, x, y):
        m.trainer.optimizers[0].param_groups[0]["params"][0].data.mul_(0.9)
        m.log("val_loss", classify(m, x, y))

    def weights(callbacks):
        torch.manual_seed(0)
        module, data = Module(classify, validate, net=small_mlp()), [DataLoader(blobs(), 16)] * 2
        return fit(callbacks, module, data, limit_val_batches=0).model.state_dict()

    torch.testing.assert_close(weights(g.geometry_suite(strict=True)), weights([]), rtol=0, atol=0)


@pytest.mark.slow
def test_an_action_whose_value_is_fitted_is_no_class():
    def loss(m, x, actions):
        return F.mse_loss(m.net(x).gather(1, actions[:, None]), 5 + x[:, :1].abs())

    assert "heldout_accuracy/val" not in measured(Module(loss, net=small_mlp()), X, Y)


def test_targets_that_differ_in_shape_between_batches_leave_the_loss_and_the_rank():
    def loss(m, x):
        kept = int(x[0, 0] > 0) + 2
        return F.mse_loss(m.net(x)[:, :kept], 2 * x[:, :kept].flip(1).roll(1, 0))

    history = measured(module := Module(loss, net=small_mlp()), X)
    assert {int(x > 0) for x in X[::16, 0]} == {0, 1} and "heldout_r2/val" not in history
    expected = torch.stack([loss(module, part) for part in X.split(16)]).mean()
    assert last(history, "heldout_loss/val") == close(expected)


def test_a_nanogpt_loop():
    class GPT(nn.Sequential):
        def forward(self, idx, targets=None):
            logits = super().forward(idx)
            if targets is None:
                return logits[:, [-1]], None
            return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)

    texts = {"train": torch.zeros(16, 5).long(), "val": torch.randint(9, (16, 5))}

    def get_batch(split):
        x = texts[split][torch.randperm(16)]
        return x[:, :-1], x[:, 1:].masked_fill(torch.arange(4) < 2, -1)

    model = GPT(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 9))
    state = torch.get_rng_state()
    monitor = g.Monitor(model, g.geometry_suite(g.HeldOut(get_batch, size=48)))
    with torch.autocast("cpu", torch.bfloat16):
        monitor.step()
        monitor.close()
    assert torch.equal(state, torch.get_rng_state())
    logits, loss = model(*(batch := get_batch("val")))
    right = (logits.argmax(-1) == batch[1])[:, 2:].float().mean()
    assert last(monitor.history, "heldout_loss/val") == close(loss.detach())
    assert last(monitor.history, "heldout_accuracy/val") == close(right)
    assert monitor.history.series("probe_accuracy/val")[0] == [0, 1]
