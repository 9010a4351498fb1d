"""The suite on unmodified modules, against values worked out by hand."""

import copy

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from kit import Classifying, blobs, fit, last, loaders, reference_rankme, small_mlp
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AUROC, F1Score

from geomcallbacks import HeldOut, RankMe, TaskAccuracy, geometry_suite
from geomrecipes.transformer import Size, language_model

both_packages = pytest.mark.parametrize("package", [pl, pytorch_lightning])


def module_of(package, make_net, **methods):
    return type("Module", (Classifying, package.LightningModule), methods)(make_net)


def measured(model, data, held_out=None, package=pl):
    suite = geometry_suite(held_out, every=2, strict=True)
    fit(suite, model, data, package=package, max_steps=3)
    model.eval().requires_grad_(False)
    return suite[0].history


def check(history, rows, logits, targets):
    logits, targets = logits[targets != -100], targets[targets != -100]
    assert history.series("rankme/val")[0] == [0, 2, 3]
    assert last(history, "rankme/val") == pytest.approx(reference_rankme(rows), rel=1e-4)
    loss = cross_entropy(logits, targets).item()
    accuracy = (logits.argmax(-1) == targets).double().mean().item()
    assert last(history, "heldout_accuracy/val") == pytest.approx(accuracy, abs=1e-6)
    assert last(history, "heldout_loss/val") == pytest.approx(loss, rel=1e-4)
    chance = targets.bincount().max().item() / len(targets)
    assert last(history, "heldout_chance/val") == pytest.approx(chance)
    assert 0 <= last(history, "probe_accuracy/val") <= 1


def both_loaders(*tensors):
    return [DataLoader(TensorDataset(*tensors), 16) for _ in range(2)]


def padded_tokens(count=50, length=10):
    generator = torch.Generator().manual_seed(0)
    real = torch.arange(length) < torch.randint(3, length + 1, (count, 1), generator=generator)
    return torch.randint(1, 20, (count, length), generator=generator) * real, real


@pytest.mark.slow
@both_packages
def test_mlp(package):
    model = module_of(package, small_mlp)
    history, (x, y) = measured(model, loaders(), package=package), blobs(70, 1).tensors
    check(history, model.net[:4](x), model(x), y)
    first_layer = last(history, "rankme_layers/val/net.2.input")
    assert first_layer == pytest.approx(reference_rankme(model.net[:2](x)), rel=1e-4)
    steps, ranks = history.series("rankme_layers/val/net.4.input")
    assert last(history, "rankme_floor/val/net.4.input") == min(ranks)
    assert last(history, "rankme_floor_step/val/net.4.input") == steps[ranks.index(min(ranks))]


@pytest.mark.slow
@both_packages
def test_cnn_on_digits(package):
    def block(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3), nn.BatchNorm2d(after), nn.ReLU(True))

    digits = load_digits()
    x, y = torch.tensor(digits.images[:150, None]).float() / 16, torch.tensor(digits.target[:150])
    model = module_of(
        package, lambda: nn.Sequential(block(1, 8), block(8, 12), nn.Flatten(), nn.Linear(192, 10))
    )
    history = measured(model, both_loaders(x, y), package=package)
    check(history, model.net[:2](x).mean((2, 3)), model(x), y)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 16), nn.Linear(16, 2)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, enable_nested_tensor=True
        )

    def pooled(self, tokens):
        states = self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0)
        return (states * (tokens != 0)[..., None]).sum(1) / (tokens != 0).sum(1, keepdim=True)

    def forward(self, tokens):
        return self.head(self.pooled(tokens))


@pytest.mark.slow
@both_packages
def test_transformer_encoder_with_padding(package):
    tokens, _ = padded_tokens()
    model, labels = module_of(package, Encoder), tokens[:, 0] % 2
    history = measured(model, both_loaders(tokens, labels), package=package)
    check(history, model.net.pooled(tokens), model(tokens), labels)


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def lora_gpt2():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, init_lora_weights=False)
    return get_peft_model(tiny_gpt2(), config)


class CausalLM:
    def __init__(self, make_net):
        super().__init__()
        torch.manual_seed(0)
        self.net = make_net()

    def training_step(self, batch, _):
        return self.net(**batch).loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "make_net", "left"),
    [(pl, tiny_gpt2, False), (pytorch_lightning, tiny_gpt2, True), (pl, lora_gpt2, True)],
)
def test_hugging_face_causal_lm(package, make_net, left):
    tokens, real = padded_tokens()
    shifts = [int((~mask).sum()) * left for mask in real]
    examples = [
        {"input_ids": row.roll(n), "attention_mask": mask.roll(n).long(), "labels": row.roll(n)}
        for row, mask, n in zip(tokens, real, shifts, strict=True)
    ]
    model = type("Module", (CausalLM, package.LightningModule), {})(make_net)
    history = measured(model, [DataLoader(examples, 16)] * 2, package=package)

    states, texts = [], [row[mask] for row, mask in zip(tokens, real, strict=True)]
    model.net.transformer.ln_f.register_forward_pre_hook(lambda _, x: states.append(x[0][0, -1]))
    logits = torch.cat([model.net(input_ids=text[None]).logits[0, :-1] for text in texts])
    check(history, torch.stack(states), logits, torch.cat([text[1:] for text in texts]))


@pytest.mark.slow
def test_nanogpt_style_module():
    class GPT(CausalLM, pl.LightningModule):
        def forward(self, idx, targets=None):
            logits = self.net(idx)
            if targets is None:
                return logits[:, [-1]], None
            return logits, cross_entropy(logits.flatten(0, 1), targets.flatten())

        def training_step(self, batch, _):
            return self(*batch)[1]

        validation_step = training_step

    text = torch.randint(20, (40, 9), generator=torch.Generator().manual_seed(0))
    x, y = text[:, :-1], text[:, 1:]
    model = GPT(lambda: language_model(Size(2, 16, 2), 20, 8))
    history = measured(model, both_loaders(x, y), HeldOut(forward=lambda m, batch: m(*batch)))
    states = []
    model.net.blocks[-1].register_forward_hook(lambda *call: states.append(call[2][:, -1]))
    logits = model.net(x)
    check(history, states[0], logits, y)


class StudentTeacher(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 12), nn.Tanh())
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def training_step(self, batch, _):
        return mse_loss(self.student(batch[0]), self.teacher(batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.student.parameters(), 0.1)


def test_two_views_without_labels_or_validation(capsys):
    x, model = blobs().tensors[0], StudentTeacher()
    views = TensorDataset(x, x + 0.1)
    history = measured(model, [DataLoader(views, 16)], HeldOut(views, model="student"))
    assert last(history, "rankme/val") == pytest.approx(reference_rankme(model.student(x)), 1e-4)
    expected = model.training_step(views.tensors, 0).item()
    assert last(history, "heldout_loss/val") == pytest.approx(expected, rel=1e-5)
    assert "heldout_accuracy/val" not in history
    assert capsys.readouterr().out.count("idle. The data has no targets") == 1


def test_a_loss_that_couples_examples_has_a_note():
    def info_nce(module, batch):
        a, b = (normalize(module(view)) for view in batch)
        return cross_entropy(a @ b.T, torch.arange(len(a)))

    x = blobs().tensors[0]
    accuracy = TaskAccuracy(HeldOut((x, x + 0.1), model="student", loss=info_nce))
    fit([accuracy], StudentTeacher(), both_loaders(x, x)[:1], max_steps=1)
    assert "couples examples" in accuracy.history.notes("heldout_loss/val")[0]


def test_regression():
    def training_step(self, batch, _):
        return mse_loss(self(batch[0]), batch[1])

    x = blobs().tensors[0]
    model = module_of(pl, small_mlp, training_step=training_step, validation_step=training_step)
    history = measured(model, both_loaders(x, y := x[:, :3] * 2))
    expected = r2_score(y, model(x), multioutput="variance_weighted")
    assert last(history, "heldout_r2/val") == pytest.approx(expected, abs=1e-5)
    assert last(history, "heldout_loss/val") == pytest.approx(
        mse_loss(model(x), y).item(), rel=1e-5
    )
    assert last(history, "probe_r2/val") > 0.5


def test_any_torchmetrics_metric():
    model, metric = module_of(pl, small_mlp), F1Score("multiclass", num_classes=3, average="macro")
    f1 = TaskAccuracy(metric=metric)
    auroc = TaskAccuracy(metric=AUROC("multiclass", num_classes=3), name="auroc")
    fit([f1, auroc], model, max_steps=2)
    x, y = blobs(70, 1).tensors
    chances = model(x).detach().softmax(1)
    expected = f1_score(y, chances.argmax(1), average="macro")
    assert last(f1.history, "heldout_accuracy/val") == pytest.approx(expected, rel=1e-5)
    expected = roc_auc_score(y, chances, multi_class="ovr")
    assert last(f1.history, "auroc/heldout_accuracy/val") == pytest.approx(expected, rel=1e-5)
    assert last(f1.history, "auroc/heldout_chance/val") == 0.5
    assert not metric.update_called


def test_a_model_that_runs_only_under_autocast():
    def make_net():
        return nn.Sequential(nn.Linear(8, 16).bfloat16(), nn.ReLU(), nn.Linear(16, 3))

    rank = RankMe(strict=True)
    fit([rank], module_of(pl, make_net), precision="bf16-mixed", max_steps=1)
    assert 2 < last(rank.history, "rankme/val") <= 16


def test_a_layer_that_runs_twice_gives_all_its_rows():
    def forward(module, batch):
        return module(batch[0]) + module(-batch[0])

    model, rank = module_of(pl, small_mlp), RankMe(HeldOut(forward=forward), layer="net.0")
    fit([rank], model, max_steps=1)
    x = blobs(70, 1).tensors[0]
    expected = reference_rankme(model.net[0](torch.cat([x, -x])))
    assert last(rank.history, "rankme/val") == pytest.approx(expected, rel=1e-4)
    assert "runs 2 times" in rank.history.notes("rankme/val")[0]
