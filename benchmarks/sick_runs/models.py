"""Small networks, and the losses of those that are neither classifiers nor regressors."""

from functools import partial
from itertools import pairwise

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from .tasks import LENGTH, VOCAB


def mlp(*widths, act=nn.ReLU):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def patches(x):
    return x.unfold(2, 2, 2).unfold(3, 2, 2).reshape(len(x), 16, 4)


class Net(nn.Module):
    """Holds named parts. ``blocks`` are a stack between ``stem`` and ``head``."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, nn.Sequential(*part) if isinstance(part, list) else part)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ResNet(Net):
    def __init__(self, d=16):
        def unit(inputs=d, stride=1):
            return nn.Conv2d(inputs, d, 3, stride, 1, bias=False), nn.BatchNorm2d(d), nn.ReLU()

        blocks = [Residual(*unit(), *unit()[:2]) for _ in range(2)]
        super().__init__(stem=list(unit(1, 2)), blocks=blocks, head=nn.Linear(d, 10))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class MixerBlock(Net):
    def __init__(self, d):
        across, within = mlp(16, 32, 16, act=nn.GELU), mlp(d, 2 * d, d, act=nn.GELU)
        super().__init__(norm=nn.LayerNorm(d), across=across, mlp=Residual(nn.LayerNorm(d), within))

    def forward(self, x):
        return self.mlp(x + self.across(self.norm(x).mT).mT)


class Mixer(Net):
    def __init__(self, d=24):
        blocks = [MixerBlock(d), MixerBlock(d)]
        super().__init__(stem=nn.Linear(4, d), blocks=blocks, head=nn.Linear(d, 10))

    def forward(self, x):
        return self.head(self.blocks(self.stem(patches(x))).mean(1))


class LSTM(Net):
    def __init__(self, d=48, dropout=0.0):
        stem, rnn = nn.Embedding(VOCAB, d), nn.LSTM(d, d, batch_first=True)
        super().__init__(stem=stem, rnn=rnn, drop=nn.Dropout(dropout), head=nn.Linear(d, VOCAB))

    def forward(self, x):
        return self.head(self.drop(self.rnn(self.drop(self.stem(x)))[0]))


class Encoder(Net):
    def __init__(self, d=32, scale=1.0, **options):
        layer = nn.TransformerEncoderLayer(d, 2, 2 * d, 0.0, batch_first=True, **options)
        body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        super().__init__(stem=nn.Embedding(VOCAB, d), body=body, head=nn.Linear(d, 6), scale=scale)
        self.position = nn.Parameter(torch.randn(LENGTH, d))

    def forward(self, x):
        real = (x != 0)[..., None]
        h = self.body(self.stem(x) * self.scale + self.position, src_key_padding_mask=x == 0)
        return self.head((h * real).sum(1) / real.sum(1))


class VAE(Net):
    def __init__(self):
        half = partial(mlp, act=nn.SiLU)
        super().__init__(encoder=half(64, 96, 64, 16), decoder=half(8, 64, 96, 64), beta=1.0)

    def forward(self, x):
        mean, log_var = self.encoder(x).chunk(2, 1)
        kl = (mean**2 + log_var.exp() - 1 - log_var).sum(1).mean() / 2
        return self.decoder(mean + torch.randn_like(mean) * (log_var / 2).exp()), kl

    def loss(self, x, y, error=F.binary_cross_entropy_with_logits):
        logits, kl = self(x)
        return 64 * error(logits, y) + self.beta * kl


class Recommender(Net):
    def __init__(self, d=4, sparse=False):
        super().__init__(**{k: nn.Embedding(100, d, sparse=sparse) for k in ("users", "items")})
        for p in self.parameters():
            nn.init.normal_(p, std=0.1)

    def forward(self, x):
        return (self.users(x[:, 0]) * self.items(x[:, 1])).sum(1, keepdim=True)


class GAN(Net):
    def __init__(self):
        super().__init__(generator=mlp(4, 64, 64, 2), critic=mlp(2, 64, 64, 1, act=nn.LeakyReLU))

    def forward(self, x):
        return self.critic(self.generator(torch.randn(len(x), 4)))

    def loss(self, x, _):
        return F.softplus(-self(x)).mean()


class UNet(Net):
    def __init__(self, d=8):
        def stage(a, b):
            return [nn.Conv2d(a, b, 3, 1, 1), nn.ReLU(), nn.Conv2d(b, b, 3, 1, 1), nn.ReLU()]

        head = nn.Conv2d(d, 2, 1)
        super().__init__(down=stage(1, d), middle=stage(d, 2 * d), up=stage(3 * d, d), head=head)

    def forward(self, x):
        skip = self.down(x)
        deep = F.interpolate(self.middle(F.avg_pool2d(skip, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([skip, deep], 1)))


class Attention(Net):
    def __init__(self, d):
        super().__init__(qkv=nn.Linear(d, 3 * d), out=nn.Linear(d, d), scale=1 / d)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT * self.scale).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class ViT(Net):
    def __init__(self, d=32):
        parts = (Attention(d), mlp(d, 2 * d, d, act=nn.GELU), Attention(d), mlp(d, 2 * d, d))
        blocks = [Residual(nn.LayerNorm(d), part) for part in parts]
        super().__init__(stem=nn.Linear(4, d), blocks=blocks, head=nn.Linear(d, 10))
        self.position = nn.Parameter(0.5 * torch.randn(16, d))

    def forward(self, x):
        return self.head(self.blocks(self.stem(patches(x)) + self.position).mean(1))


class TCN(Net):
    def __init__(self, d=24):
        shapes = ((1, 1), (d, 2), (d, 4))
        blocks = [nn.Sequential(nn.Conv1d(a, d, 3, dilation=k), nn.ReLU()) for a, k in shapes]
        super().__init__(blocks=blocks, head=nn.Linear(d, 6))

    def forward(self, x):
        return self.head(self.blocks(x).mean(2))


class GRU(Net):
    def __init__(self, d=32, outputs=2):
        super().__init__(rnn=nn.GRU(1, d, batch_first=True), head=nn.Linear(d, outputs))

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class GraphNet(Net):
    def __init__(self, d=48):
        blocks = [mlp(2 * d, d, d) for _ in range(3)]
        super().__init__(stem=nn.Linear(6, d), blocks=blocks, head=nn.Linear(d, 3))

    def forward(self, x):
        h, edges = self.stem(x[..., :6]), x[..., 6:]
        for block in self.blocks:
            h = h + block(torch.cat([h, edges @ h / edges.sum(2, keepdim=True)], 2))
        return self.head(h)


class Towers(Net):
    def __init__(self):
        super().__init__(left=mlp(16, 64, 64, 16), right=mlp(16, 64, 64, 16))

    def forward(self, x):
        return F.normalize(self.left(x[:, 0])), F.normalize(self.right(x[:, 1]))

    def loss(self, x, _, temperature=0.1):
        a, b = self(x)
        return F.cross_entropy(a @ b.T / temperature, torch.arange(len(x)))


class Denoiser(Net):
    def __init__(self, d=64):
        blocks = [Residual(nn.LayerNorm(d), mlp(d, d, d, act=nn.SiLU)) for _ in range(2)]
        super().__init__(stem=nn.Linear(3, d), blocks=blocks, head=nn.Linear(d, 2))

    def forward(self, x, t):
        return self.head(self.blocks(self.stem(torch.cat([x, t], 1))))

    def loss(self, x, _, target=lambda noise: noise):
        t, noise = 1.57 * torch.rand(len(x), 1), torch.randn_like(x)
        return F.mse_loss(self(t.cos() * x + t.sin() * noise, t), target(noise))


def residual_mlp(d=96):
    blocks = [Residual(nn.LayerNorm(d), mlp(d, d, d, act=nn.GELU)) for _ in range(2)]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, d), *blocks, nn.Linear(d, 10))


COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SHAPE = COMMON | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SHAPE, intermediate_size=64, **options))


def bert(kind=hf.BertForSequenceClassification, initializer_range=0.1):
    options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_labels": 6}
    options |= {"initializer_range": initializer_range, "max_position_embeddings": LENGTH}
    return kind(hf.BertConfig(**SHAPE, intermediate_size=64, **options))


def gpt2(**options):
    options |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SHAPE, n_positions=LENGTH, **options))


def t5():
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(**COMMON, **shape, dropout_rate=0.0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)
