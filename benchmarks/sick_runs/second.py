"""The second set of held-out runs."""

from copy import deepcopy
from functools import partial

import peft
import torch
from torch import nn
from torch.nn import functional as F

from . import loops, models, tasks
from .labels import DEAD, DIVERGED, OVERFIT, REGRESSED, SATURATED, SPIKE, STUCK, healthy, sick
from .loops import Run, always, during, fill, lit, paced, regress, using, warm

TRAINER = {"loss": loops.built_in, "host": loops.hugging_face, "steps": 200, "batch": 16}

unet = Run(models.UNet, tasks.discs, optimizer=using("Adam", 2e-3), batch=8)
vit = Run(models.ViT, tasks.digits, steps=350)
tcn = Run(models.TCN, tasks.tones, steps=500)
gru = Run(models.GRU, tasks.waves, regress, using("Adam", 1e-2), steps=400)
graph = Run(models.GraphNet, tasks.graphs, batch=16, steps=400)
towers = Run(models.Towers, tasks.views, models.Towers.loss, steps=500, batch=64)
denoiser = Run(models.Denoiser, tasks.moons, models.Denoiser.loss, steps=500, batch=128)
resmlp = Run(models.residual_mlp, tasks.digits, schedule=warm("cosine", 20), steps=600, batch=96)
gpt2 = Run(models.gpt2, tasks.documents, **TRAINER)
t5 = Run(models.t5, tasks.sorting, **TRAINER)


def gaussian(output, y, positive=lambda v: F.softplus(v) + 1e-3):
    mean, variance = output[:, :2], positive(output[:, 2:])
    return (variance.log() + (y - mean) ** 2 / variance).mean() / 2


def dice(model, x, y, smooth=1.0):
    p = model(x).softmax(1)[:, 1]
    recall = ((p * y).sum((1, 2)) + smooth) / (y.sum((1, 2)) + smooth)
    precision = ((p * y).sum((1, 2)) + smooth) / (p.sum((1, 2)) + smooth)
    return 1 - (2 * recall * precision / (recall + precision)).mean()


def margin(model, x, _):
    distance = torch.cdist(*model(x))
    return (distance.diag()[:, None] - distance + 0.5).relu().mean()


def two_tasks(model, x, y):
    """Alternates between the class and its parity, which has a head of its own."""
    if model.training and model.turn:
        return F.cross_entropy(model.parity(model.blocks(x).mean(2)), y % 2)
    return loops.classify(model, x, y)


def sparse_code(model, x, y, reduce=torch.mean):
    code = model.blocks(x)
    return F.cross_entropy(model.head(code.mean(2)), y) + 2e-3 * reduce(code)


def mixup(model, x, y):
    share = torch.rand(()).item() ** 3 / 2
    logits = model(x.lerp(x.roll(1, 0), share))
    return F.cross_entropy(logits, y).lerp(F.cross_entropy(logits, y.roll(1, 0)), share)


def isolate(x, y):
    x[0, 0, 6:] = 0
    return x, y


def blank(x, y):
    x[0], y[0] = x[0] - y[0], 0
    return x, y


def sentinel(x, y):
    y[0, 0] = -9.99
    return x, y


def mislabel(x, y):
    return x, y.where(torch.arange(len(y)) % 5 > 0, y.roll(1))


def oversample(x, y):
    rows = torch.cat([torch.arange(60), torch.arange(12).repeat(30)])
    return x[rows], y[rows]


def noisy(x, y):
    return x + 0.7 * torch.randn_like(x), y


def copy_optimizer(model):
    return loops.ADAMW(deepcopy(model))


def checkpoint(model, reentrant=False):
    model.transformer.wte.requires_grad_(False)
    model.transformer.wpe.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.disable_input_require_grads()


def quantise(module, straight_through=True):
    def hook(_, __, h):
        rounded = (16 * h).round() / 16
        return h + (rounded - h).detach() if straight_through else rounded

    module.register_forward_hook(hook)


def kaiming(model):
    for name, module in model.named_modules():
        if name.endswith((".q", ".k")):
            nn.init.kaiming_normal_(module.weight)


def temperature(state, rate=0.0):
    for i in (0, 2):
        state.model.blocks[i][1].scale = 1 / 32 / max((1 - rate) ** state.step, 4e-3)


def grow(state):
    for block in state.model.transformer.h:
        block.attn.c_attn.weight.data[:, :64] *= 1.025


def drop_norm(model):
    model.blocks[0][0] = nn.Identity()


def prune(state, final):
    for block in state.model.blocks[1:]:
        weight = block[0].weight.data
        share = final * min(max(state.step - 200, 0) / 200, 1)
        weight[weight.abs() < weight.abs().quantile(share)] = 0


def average(state, restore=True):
    """Evaluates an average of the weights at step 250, and then puts the weights back."""
    if state.step == 0:
        state.mean = deepcopy(state.model.state_dict())
    for name, p in state.model.state_dict().items():
        state.mean[name].lerp_(p, 0.003)
    if state.step == 250 and not restore:
        state.model.load_state_dict(state.mean)


def unscaled(state):
    if state.step == 200:
        for p in state.model.parameters():
            p.grad *= 1024


def lora():
    config = peft.LoraConfig(r=8, target_modules=["q", "v", "wi"], modules_to_save=["lm_head"])
    return peft.get_peft_model(models.t5(), config)


def linear(end):
    return paced("LambdaLR", lambda step: 1 - step / end)


@tasks.fixed
def raw_digits():
    x, y = tasks.digits()
    return 1023 * (x + 0.1 * torch.rand_like(x)), y


def kelvin():
    x, y = tasks.tones()
    return x + 288, y


spread = gru.but(model=partial(models.GRU, outputs=4), loss=partial(regress, error=gaussian))
overlap = unet.but(loss=dice, optimizer=using("Adam", 1e-3))
sgd_tcn = tcn.but(optimizer=using("SGD", 0.03, momentum=0.9))
fading = graph.but(optimizer=using("SGD", 0.05, momentum=0.9), schedule=linear(400))
checkpointed = gpt2.but(setup=checkpoint, host=loops.plain)
quantised = tcn.but(setup=lambda m: quantise(m.blocks[1]))
averaged, pruned = vit.but(before=average), tcn.but(after=partial(prune, final=0.5))
flipped = unet.but(feed=during(150, lambda x, y: (x.flip(2, 3), y.flip(1, 2))))
penalised, unnormed = tcn.but(loss=sparse_code), vit.but(setup=drop_norm)
lit_unet, lit_tcn, lit_gru = (run.but(host=lit, steps=300) for run in (unet, tcn, gru))
lit_graph = graph.but(host=lit, steps=300)
quiet_graph, quiet_tcn = graph.but(reports_loss=False), tcn.but(reports_loss=False)
multi = tcn.but(loss=two_tasks, before=lambda s: setattr(s.model, "turn", s.step % 2))
multi = multi.but(setup=lambda m: (m.add_module("parity", nn.Linear(24, 2)), setattr(m, "turn", 0)))

# fmt: off
SICK = [
    sick("graph/isolated node", quiet_graph, DIVERGED, onset=230, feed=during(230, isolate, 1)),
    sick("gru/variance not kept positive", spread, DIVERGED,
         loss=partial(regress, error=partial(gaussian, positive=lambda v: v + 1))),
    sick("unet/empty mask and no smoothing", overlap.but(feed=during(170, blank, 1)), DIVERGED,
         onset=170, loss=partial(dice, smooth=0.0)),
    sick("graph/linear decay runs below zero", fading, DIVERGED, SPIKE, REGRESSED, onset=250,
         schedule=linear(250)),
    sick("tcn/nll_loss on raw logits", lit_tcn, DIVERGED, STUCK,
         loss=lambda m, x, y: F.nll_loss(m(x), y)),
    sick("gru/sentinel among the targets", lit_gru, SPIKE, onset=210,
         feed=during(210, sentinel, 1)),
    sick("vit/averaged weights not swapped out", averaged, SPIKE, REGRESSED, onset=250,
         before=partial(average, restore=False)),
    sick("gpt2/shard from another tokenizer", gpt2, SPIKE, onset=140,
         feed=during(140, lambda x, y: (33 - x, 33 - y), 4)),
    sick("towers/a batch of duplicates", towers, SPIKE, onset=330,
         feed=during(330, lambda x, y: (x[:2].repeat(32, 1, 1), y), 2)),
    sick("unet/masks with the classes swapped", lit_unet, SPIKE, onset=200,
         feed=during(200, lambda x, y: (x, 1 - y), 1)),
    sick("gru/optimizer holds a copy's weights", gru, STUCK, optimizer=copy_optimizer),
    sick("gpt2/reentrant checkpoints behind frozen embeddings", checkpointed, STUCK,
         layers=["transformer.h.0", "transformer.h.1"], setup=partial(checkpoint, reentrant=True)),
    sick("t5/warm-up counted in tokens", t5.but(schedule=warm("constant_with_warmup", 20)), STUCK,
         schedule=warm("constant_with_warmup", 2_000_000)),
    sick("tcn/rounding without a straight-through gradient", quantised, STUCK,
         layers=["blocks.0", "blocks.1"], setup=lambda m: quantise(m.blocks[1], False)),
    sick("denoiser/the target's noise is drawn again", denoiser, STUCK,
         loss=partial(models.Denoiser.loss, target=torch.randn_like)),
    sick("graph/clip norm of zero meant as none", quiet_graph, STUCK, clip=0.0),
    sick("tcn/activity penalty summed", penalised, DEAD, STUCK, layers=["blocks.2"],
         loss=partial(sparse_code, reduce=torch.sum)),
    sick("tcn/inputs in kelvin", quiet_tcn, DEAD, STUCK, data=kelvin),
    sick("tcn/one step with the loss scale left in", sgd_tcn, DEAD, SPIKE, REGRESSED, DIVERGED,
         onset=200, on_grads=unscaled),
    sick("graph/RMSprop with alpha near one", lit_graph.but(optimizer=using("RMSprop", 2e-3)), DEAD,
         SPIKE, DIVERGED, optimizer=using("RMSprop", 2e-3, alpha=0.9999)),
    sick("vit/temperature annealed each step, not each epoch", vit, SATURATED,
         layers=["blocks.0.1", "blocks.2.1"], before=partial(temperature, rate=0.02)),
    sick("vit/10-bit pixels into attention without a norm", unnormed, SATURATED,
         layers=["blocks.0.1"], data=raw_digits),
    sick("t5/unscaled attention given Kaiming's weights", t5, SATURATED, setup=kaiming,
         layers=["encoder.block.0.layer.0.SelfAttention", "decoder.block.0.layer.0.SelfAttention",
                 "decoder.block.0.layer.1.EncDecAttention"]),
    sick("gpt2/sign of the decay on queries and keys", gpt2, SATURATED, after=grow,
         layers=["transformer.h.0.attn", "transformer.h.1.attn"]),
    sick("resmlp/a bad join mislabels a fifth of the images", resmlp, OVERFIT, REGRESSED,
         prepare=mislabel),
    sick("graph/a few graphs oversampled", graph, OVERFIT, prepare=oversample),
    sick("gpt2/data sharded twice", gpt2.but(steps=250), OVERFIT, REGRESSED,
         prepare=lambda x, y: (x[::12][::12], y[::12][::12])),
    sick("towers/a debugging subset left in", towers.but(host=lit, steps=300), OVERFIT,
         prepare=loops.only(100)),
    sick("unet/late flips reach the image but not the mask", flipped, REGRESSED, SPIKE, onset=150,
         feed=during(150, lambda x, y: (x.flip(2, 3), y))),
    sick("tcn/pruning ramps to all the weights", pruned, REGRESSED, DEAD, onset=200,
         after=partial(prune, final=0.999)),
    sick("gru/sensor gain drifts in the training stream", gru, REGRESSED, OVERFIT, onset=150,
         feed=lambda t, x, y: (x, y * (1 - min(max(t - 150, 0) / 250, 0.85)))),
    sick("t5/second stage reverses the targets", t5, REGRESSED, SPIKE, OVERFIT,
         onset=130, feed=during(130, lambda x, y: (x, y.flip(1)))),
]
# fmt: on

HEALTHY = {
    "unet/constant": unet,
    "unet/Lightning": lit_unet,
    "unet/Dice loss": overlap,
    "unet/late flips": flipped,
    "unet/batch of one": unet.but(batch=1, steps=500, optimizer=using("Adam", 1e-3)),
    "unet/polynomial decay": unet.but(schedule=warm("polynomial", 10), reports_loss=False),
    "unet/frozen encoder": unet.but(setup=lambda m: m.down.requires_grad_(False)),
    "unet/accumulation": unet.but(accumulate=3, batch=2, steps=200),
    "vit/constant": vit,
    "vit/averaged weights": averaged,
    "vit/no first norm": unnormed,
    "vit/mixup": vit.but(loss=mixup),
    "vit/cosine": vit.but(schedule=warm("cosine", 60), host=lit, steps=300),
    "vit/one cycle": vit.but(schedule=paced("OneCycleLR", 6e-3, 351), clip=1.0),
    "vit/zero branches": vit.but(setup=lambda m: fill(0, m.blocks[0][1].out, m.blocks[1][1][2])),
    "vit/head first": vit.but(before=lambda s: s.model.blocks.requires_grad_(s.step >= 80)),
    "tcn/constant": tcn,
    "tcn/Lightning": lit_tcn,
    "tcn/momentum": sgd_tcn,
    "tcn/quantised": quantised,
    "tcn/half pruned": pruned,
    "tcn/activity penalty": penalised,
    "tcn/alternating tasks": multi,
    "tcn/noise that fades": tcn.but(feed=during(0, noisy, 250)),
    "tcn/Adadelta": quiet_tcn.but(optimizer=using("Adadelta", 1.0)),
    "gru/constant": gru,
    "gru/Lightning": lit_gru,
    "gru/negative likelihood": spread,
    "gru/absolute error": gru.but(loss=partial(regress, error=F.l1_loss), clip=0.5),
    "gru/batch of two": gru.but(batch=2, steps=600, optimizer=using("Adam", 3e-3)),
    "gru/growing context": gru.but(feed=lambda t, x, y: (x[:, -4 - t // 60 * 2 :], y)),
    "gru/growing restarts": gru.but(schedule=paced("CosineAnnealingWarmRestarts", 50, 2)),
    "gru/exponential decay": gru.but(schedule=paced("ExponentialLR", 0.985), reports_loss=False),
    "graph/constant": graph,
    "graph/decay to zero": fading,
    "graph/RMSprop": lit_graph.but(optimizer=using("RMSprop", 1e-3)),
    "graph/bf16": graph.but(bf16=True, steps=250),
    "graph/one graph a step": quiet_graph.but(batch=1, optimizer=using("Adam", 1e-3)),
    "graph/unused head": graph.but(setup=lambda m: m.add_module("edges", nn.Bilinear(48, 48, 1))),
    "graph/summed loss": graph.but(loss=partial(loops.classify, reduction="sum")),
    "graph/accumulation": lit_graph.but(accumulate=2, batch=4, clip=1.0, steps=200),
    "towers/InfoNCE": towers,
    "towers/Lightning": towers.but(host=lit, steps=300, schedule=warm("cosine", 30)),
    "towers/margin loss": towers.but(loss=margin),
    "towers/locked tower": towers.but(setup=lambda m: m.left.requires_grad_(False)),
    "towers/low temperature": towers.but(loss=partial(models.Towers.loss, temperature=0.02)),
    "towers/input dropout": towers.but(feed=always(lambda x, y: (F.dropout(x, 0.2), y))),
    "denoiser/constant": denoiser,
    "denoiser/zero head": denoiser.but(setup=lambda m: fill(0, m.head)),
    "denoiser/batch of eight": denoiser.but(batch=8, optimizer=using("Adam", 1e-3)),
    "denoiser/RAdam": denoiser.but(optimizer=using("RAdam", 3e-3), reports_loss=False),
    "denoiser/bf16": denoiser.but(bf16=True, host=lit, steps=250),
    "resmlp/fits to zero loss": resmlp,
    "gpt2/constant": gpt2,
    "gpt2/checkpoints": checkpointed,
    "gpt2/warm-up and decay": gpt2.but(schedule=warm("linear", 50)),
    "gpt2/accumulation": gpt2.but(accumulate=2, batch=4),
    "gpt2/untied head": gpt2.but(model=partial(models.gpt2, tie_word_embeddings=False)),
    "gpt2/plain loop": gpt2.but(host=loops.plain, schedule=warm("cosine", 20), clip=1.0),
    "t5/constant": t5,
    "t5/LoRA": t5.but(model=lora),
    "t5/Adafactor": t5.but(optimizer=using("Adafactor", 0.02)),
    "t5/plain loop": t5.but(host=loops.plain, steps=300, schedule=warm("cosine", 20)),
}

CASES = SICK + healthy(HEALTHY)
