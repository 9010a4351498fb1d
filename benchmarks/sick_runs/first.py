"""The first set of held-out runs."""

from copy import deepcopy
from functools import partial

import peft
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from . import loops, models, tasks
from .labels import DEAD, DIVERGED, OVERFIT, REGRESSED, SATURATED, SPIKE, STUCK, healthy, sick
from .loops import Run, always, at, during, fill, lit, paced, regress, using, warm

SGD = using("SGD", 0.03, momentum=0.9)
TRAINER = {"loss": loops.built_in, "host": loops.hugging_face, "steps": 200, "batch": 16}

resnet = Run(models.ResNet, tasks.digits, optimizer=SGD)
mixer = Run(models.Mixer, tasks.digits, optimizer=using("AdamW", 5e-3), steps=400)
lstm = Run(models.LSTM, tasks.text, optimizer=using("Adam", 1e-2), batch=16, steps=400)
encoder = Run(models.Encoder, tasks.topics, optimizer=using("AdamW", 1e-3), steps=250)
tabular = Run(partial(models.mlp, 10, 96, 96, 96, 1), tasks.table, regress, steps=600, batch=64)
vae = Run(models.VAE, tasks.bitmaps, models.VAE.loss, steps=500, batch=64)
factors = Run(models.Recommender, tasks.ratings, regress, using("Adam", 0.02), steps=600, batch=256)
llama = Run(models.llama, tasks.documents, **TRAINER)
bert = Run(models.bert, tasks.topics, optimizer=using("AdamW", 1e-3), **TRAINER)
masked = bert.but(model=partial(models.bert, hf.BertForMaskedLM), data=tasks.cloze)


def lora(zero_both=False):
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    base = models.llama()
    nn.init.normal_(base.lm_head.weight, std=0.2)
    model = peft.get_peft_model(base, config)
    fill(0, *(m for name, m in model.named_modules() if zero_both and name.endswith("lora_A")))
    return model


def train_critic(state):
    x, model = state.batches[0][0], state.model
    model.zero_grad()
    (F.softplus(-model.critic(x)) + F.softplus(model(x))).mean().backward()
    model.generator.zero_grad()
    state.optimizer.step()


def two_rates(model, kind=torch.optim.Adam, **options):
    rates = {model.generator: 3e-4, model.critic: 2e-3}
    return kind([{"params": m.parameters(), "lr": lr} for m, lr in rates.items()], **options)


def add_teacher(model):
    model.teacher = deepcopy(model).requires_grad_(False)


def mean_teacher(model, x, y):
    logits, target = model(x + 0.1 * torch.randn_like(x)), model.teacher(x).softmax(1)
    return F.cross_entropy(logits, y) + F.mse_loss(logits.softmax(1), target)


def follow(state):
    for mean, p in zip(state.model.teacher.parameters(), state.model.parameters(), strict=False):
        mean.lerp_(p.detach(), 0.02)


def unfreeze(state):
    for i, part in enumerate([*state.model.body.layers[::-1], state.model.stem]):
        part.requires_grad_(state.step >= 50 * (i + 1))


def naive_bce(logits, y):
    p = logits.sigmoid()
    return -(y * p.log() + (1 - y) * (1 - p).log()).mean()


def broadcast(output, y):
    return ((output - y[:, 0]) ** 2).mean()


def pinball(output, y):
    return torch.maximum(0.9 * (y - output), 0.1 * (output - y)).mean()


def first_row(value):
    return lambda x, y: (x.index_fill(0, torch.tensor(0), value), y)


def classes(keep):
    def select(x, y):
        rows = keep(y).nonzero()[:, 0]
        return x[rows], y[rows]

    return select


def detach(module):
    module.register_forward_hook(lambda _, __, output: output.detach())


def new_head(model):
    optimizer, model.head = SGD(model), nn.Linear(16, 10)
    return optimizer


def prior_bias(model):
    for block in model.blocks:
        nn.init.constant_(block[1].bias, -4.6)


def slim(model, x, y, weight):
    return loops.classify(model, x, y) + weight * model.blocks[1][1].weight.abs().sum()


def multiply_by_root(model):
    for layer in model.model.layers:
        layer.self_attn.scaling = layer.self_attn.head_dim**0.5


def leak(x, y):
    return torch.cat([x[:, :-1], y], 1), y


def restart(state):
    state.optimizer.state.clear()
    state.optimizer.param_groups[0]["lr"] = state.optimizer.defaults["lr"]


def wide_decay(state):
    state.optimizer.param_groups[0]["weight_decay"] = 0.25 * max(state.step - 200, 0)


def stale_statistics(state):
    if state.step >= 150:
        with torch.no_grad():
            state.model(state.batches[0][0] * 16)


def anneal(state):
    state.model.beta = min(1, 0.5 + state.step / 200)


gan = Run(
    models.GAN, tasks.moons, models.GAN.loss, partial(two_rates, betas=(0.0, 0.99)), steps=600
)
gan = gan.but(before=train_critic, on_grads=lambda s: s.model.critic.zero_grad(), batch=64)
sparse = factors.but(model=partial(models.Recommender, sparse=True))
wide_llama = llama.but(model=partial(models.llama, initializer_range=0.15))
long_encoder = encoder.but(optimizer=loops.ADAMW, steps=400)
adapted = llama.but(model=lora)
low_vae = vae.but(bf16=True, optimizer=using("Adam", 6e-3), steps=400)
sgd_table = tabular.but(optimizer=using("SGD", 0.02, momentum=0.9))
small_corpus = lstm.but(model=partial(models.LSTM, 64, 0.6), prepare=loops.only(250))
small_corpus = small_corpus.but(optimizer=using("Adam", 6e-3), steps=500)
few_ratings = factors.but(model=partial(models.Recommender, 12), prepare=loops.only(3000))
few_ratings = few_ratings.but(optimizer=using("Adam", 0.02, weight_decay=1e-3))
lit_resnet, lit_mixer, lit_table = (r.but(host=lit, steps=300) for r in (resnet, mixer, tabular))
quiet_lstm, quiet_table = lstm.but(reports_loss=False), tabular.but(reports_loss=False)
decayed = mixer.but(optimizer=using("AdamW", 1e-2), schedule=paced("StepLR", 150, 0.2))
adam_resnet = resnet.but(optimizer=using("AdamW", 5e-3, weight_decay=0.1), steps=400)

RESIDUALS, ATTENTIONS = ("blocks.0", "blocks.1"), [f"model.layers.{i}.self_attn" for i in (0, 1)]

# fmt: off
SICK = [
    sick("vae/log of a sigmoid in bf16", low_vae, DIVERGED,
         loss=partial(models.VAE.loss, error=naive_bce)),
    sick("vae/sign of the KL term", vae, DIVERGED, setup=lambda m: setattr(m, "beta", -1.0)),
    sick("mlp/missing value in one row", quiet_table, DIVERGED, onset=370,
         feed=during(370, first_row(torch.nan), 1)),
    sick("mlp/no zero_grad", sgd_table, DIVERGED, SPIKE, zero_grad=loops.nothing),
    sick("encoder/empty document", encoder.but(host=lit), DIVERGED, onset=140,
         feed=during(140, first_row(0), 1)),
    sick("mlp/shard with targets in other units", lit_table, SPIKE, onset=190,
         feed=during(190, lambda x, y: (x, 3 * y), 2)),
    sick("lstm/shard of binary junk", lstm, SPIKE, onset=260,
         feed=during(260, lambda x, y: (x, torch.randint_like(y, tasks.VOCAB)), 3)),
    sick("llama/resume misses the head's weights", llama, SPIKE, REGRESSED, onset=130,
         layers=["lm_head"], before=at(130, lambda s: s.model.lm_head.reset_parameters())),
    sick("mixer/resume without the optimizer's state", decayed, SPIKE, onset=320,
         before=at(320, restart)),
    sick("resnet/one shard has inverted pixels", resnet, SPIKE, REGRESSED, onset=220,
         feed=during(220, lambda x, y: (1 - x, y), 2)),
    sick("resnet/head replaced after the optimizer is made", resnet, STUCK, layers=["head"],
         optimizer=new_head),
    sick("lstm/embedding detached", quiet_lstm, STUCK, layers=["stem"],
         setup=lambda m: detach(m.stem)),
    sick("llama/both LoRA factors start at zero", adapted, STUCK, model=partial(lora, True)),
    sick("mixer/epoch scheduler stepped each batch", decayed, STUCK,
         schedule=paced("StepLR", 1, 0.2)),
    sick("encoder/zero_grad just before the step", encoder, STUCK,
         on_grads=lambda s: s.optimizer.zero_grad()),
    sick("mlp/targets broadcast in the loss", lit_table, STUCK, DEAD,
         loss=partial(regress, error=broadcast)),
    sick("mlp/one batch of raw targets", sgd_table.but(reports_loss=False), DEAD, SPIKE, REGRESSED,
         onset=200, feed=during(200, lambda x, y: (x, 5 * y + 14), 1)),
    sick("resnet/the head's prior bias given to inner layers", lit_resnet, DEAD, STUCK,
         layers=RESIDUALS, setup=prior_bias),
    sick("mlp/L2 in Adam, set as for AdamW", tabular, DEAD,
         optimizer=using("Adam", 3e-3, weight_decay=0.1)),
    sick("mlp/momentum of 0.999", tabular.but(optimizer=using("Adam", 6e-3)), DEAD,
         optimizer=using("Adam", 6e-3, betas=(0.999, 0.999))),
    sick("encoder/unit embeddings scaled by the root of the width", encoder, SATURATED,
         layers=["body.layers.0.self_attn"], model=partial(models.Encoder, scale=32**0.5)),
    sick("llama/logits multiplied by the root of the width", wide_llama, SATURATED,
         layers=ATTENTIONS, setup=multiply_by_root),
    sick("bert/initializer_range of 1", bert, SATURATED, STUCK,
         layers=[f"bert.encoder.layer.{i}.attention.self" for i in (0, 1)],
         model=partial(models.bert, initializer_range=1.0)),
    sick("encoder/sampler reseeded every three batches", long_encoder, OVERFIT,
         prepare=loops.only(96)),
    sick("lstm/left in eval mode after validation", small_corpus, OVERFIT, onset=80,
         before=at(80, lambda s: s.model.eval())),
    sick("mlp/target leaks into a later shard's feature", tabular, OVERFIT, REGRESSED, onset=250,
         feed=during(250, leak)),
    sick("recommender/weight decay not passed on", few_ratings, OVERFIT, REGRESSED,
         optimizer=factors.optimizer),
    sick("mixer/new classes without replay", mixer, REGRESSED, OVERFIT, SPIKE, onset=220,
         feed=during(220, classes(lambda y: y >= 7))),
    sick("resnet/raw images pass through batch norm in train mode", resnet, REGRESSED, OVERFIT,
         onset=150, after=stale_statistics),
    sick("bert/label map rebuilt in another order", bert, REGRESSED, SPIKE, onset=110,
         feed=during(110, lambda x, y: (x, torch.tensor([1, 2, 0, 3, 4, 5])[y]))),
    sick("lstm/weight decay schedule without a ceiling", lstm.but(optimizer=using("AdamW", 1e-2)),
         REGRESSED, onset=200, before=wide_decay),
]
# fmt: on

HEALTHY = {
    "resnet/momentum": resnet,
    "resnet/Lightning": lit_resnet,
    "resnet/strong decoupled decay": adam_resnet,
    "resnet/one cycle": resnet.but(schedule=paced("OneCycleLR", 0.025, 301)),
    "resnet/step decay": lit_resnet.but(schedule=paced("MultiStepLR", [150, 230])),
    "resnet/zero last norms": resnet.but(setup=lambda m: fill(0, *(b[4] for b in m.blocks))),
    "resnet/frozen stem": resnet.but(setup=lambda m: m.stem.requires_grad_(False)),
    "resnet/label smoothing": resnet.but(loss=partial(loops.classify, label_smoothing=0.2)),
    "resnet/slimming": resnet.but(loss=partial(slim, weight=1e-4)),
    "resnet/fits to zero loss": resnet.but(batch=96, steps=400, schedule=warm("cosine", 10)),
    "resnet/no loss reported": resnet.but(reports_loss=False, schedule=warm("linear")),
    "mixer/constant": mixer,
    "mixer/Lightning": lit_mixer,
    "mixer/step decay": decayed,
    "mixer/cosine restarts": mixer.but(schedule=paced("CosineAnnealingWarmRestarts", 100)),
    "mixer/EMA teacher": mixer.but(setup=add_teacher, loss=mean_teacher, after=follow),
    "mixer/zero head": mixer.but(setup=lambda m: fill(0, m.head)),
    "mixer/pixel dropout": mixer.but(feed=always(lambda x, y: (F.dropout(x, 0.1), y))),
    "mixer/accumulation": lit_mixer.but(accumulate=2, batch=16, steps=200),
    "lstm/constant": lstm,
    "lstm/no loss reported": quiet_lstm,
    "lstm/small corpus with dropout": small_corpus,
    "lstm/batch of two": lstm.but(batch=2, steps=600, optimizer=using("Adam", 3e-3)),
    "lstm/SGD at rate 5, clipped": lstm.but(optimizer=using("SGD", 5.0), clip=0.25),
    "lstm/tied weights": lstm.but(setup=lambda m: setattr(m.stem, "weight", m.head.weight)),
    "lstm/length curriculum": lstm.but(feed=lambda t, *b: [p[:, : 4 + t // 100 * 4] for p in b]),
    "lstm/frozen embedding": lstm.but(setup=lambda m: m.stem.requires_grad_(False), host=lit),
    "encoder/post-norm": encoder,
    "encoder/pre-norm": encoder.but(model=partial(models.Encoder, norm_first=True), host=lit),
    "encoder/long warm-up": encoder.but(schedule=warm("linear", 150)),
    "encoder/inverse root": encoder.but(schedule=warm("inverse_sqrt", 30), reports_loss=False),
    "encoder/staged unfreezing": encoder.but(before=unfreeze),
    "encoder/unused head": encoder.but(setup=lambda m: m.add_module("spare", nn.Linear(32, 2))),
    "encoder/tight clipping": encoder.but(clip=0.01),
    "encoder/batch of four": encoder.but(batch=4, steps=400),
    "mlp/regression": tabular,
    "mlp/momentum": sgd_table,
    "mlp/Lightning": lit_table,
    "mlp/quantile loss": tabular.but(loss=partial(regress, error=pinball), steps=300),
    "mlp/noisy targets": tabular.but(feed=always(lambda x, y: (x, y + torch.randn_like(y)))),
    "mlp/batch of four": quiet_table.but(batch=4, optimizer=using("Adam", 1e-3)),
    "mlp/bf16": tabular.but(bf16=True, steps=400),
    "mlp/cyclic rate": sgd_table.but(schedule=paced("CyclicLR", 1e-4, 0.03, 75)),
    "mlp/tanh": tabular.but(model=partial(models.mlp, 10, 96, 96, 1, act=nn.Tanh)),
    "vae/constant": vae,
    "vae/bf16": low_vae,
    "vae/KL warm-up": vae.but(before=anneal),
    "vae/decay to zero": vae.but(schedule=warm("cosine", 50), host=lit, steps=300),
    "recommender/dense": factors,
    "recommender/regularised": few_ratings,
    "recommender/SparseAdam": sparse.but(optimizer=using("SparseAdam", 0.02), batch=64),
    "recommender/sparse Adagrad": sparse.but(optimizer=using("Adagrad", 0.2)),
    "gan/non-saturating": gan,
    "gan/RMSprop": gan.but(
        optimizer=partial(two_rates, kind=torch.optim.RMSprop), reports_loss=False
    ),
    "llama/constant": llama,
    "llama/LoRA": adapted,
    "llama/cosine": llama.but(schedule=warm("cosine", 20)),
    "llama/grouped queries": llama.but(model=partial(models.llama, num_key_value_heads=1)),
    "llama/plain loop": llama.but(host=loops.plain, schedule=warm("polynomial", 10), clip=1.0),
    "bert/classifier": bert,
    "bert/linear decay": bert.but(schedule=warm("linear", 20)),
    "bert/frozen embeddings": bert.but(setup=lambda m: m.bert.embeddings.requires_grad_(False)),
    "bert/masked tokens": masked.but(optimizer=using("AdamW", 4e-3), steps=300, batch=32),
}

CASES = SICK + healthy(HEALTHY)
