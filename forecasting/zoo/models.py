"""The zoo's architectures. Each is an entrance, a list of blocks and a head."""

import copy
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from .settings import Settings

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_ENCODER = "microsoft/resnet-18"

_HEADS = 4

Parts = tuple[nn.Module, list[nn.Module], int]
"""The entrance, the blocks and their last width."""


class Network(nn.Module):
    def __init__(
        self, settings: Settings, shape: tuple[int, ...], vocabulary: int, outputs: int, scored: int
    ) -> None:
        """Builds the network. Only the last ``scored`` positions have targets.

        ``vocabulary`` is 0 for real inputs.
        """
        super().__init__()
        self.entrance, blocks, width = _BUILDERS[settings.model](settings, shape, vocabulary)
        self.blocks, self.scored = nn.ModuleList(blocks), scored
        is_stream = settings.model in ("transformer", "conv", "residual")
        self.norm = nn.LayerNorm(width) if is_stream else nn.Identity()
        self.head = nn.Linear(width, outputs)
        self._pools = settings.model == "text-encoder" and scored == 1
        if settings.model == "transformer" and settings.small_init:
            for weight in (each for each in self.parameters() if each.ndim == 2):
                nn.init.normal_(weight, std=0.02)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the first and last block's states and the outputs, at the scored positions."""
        first = last = self.blocks[0](self.entrance(inputs))
        for block in self.blocks[1:]:
            last = block(last)
        last = self._scored(last)
        return self._scored(first), last, self.head(self.norm(last))

    def _scored(self, states: Tensor) -> Tensor:
        if states.ndim == 4:
            return states.mean((2, 3))[:, None]
        if self._pools:
            return states.mean(1, keepdim=True)
        return states[:, None] if states.ndim == 2 else states[:, -self.scored :]


class _Positioned(nn.Module):
    def __init__(self, embedding: nn.Module, length: int, width: int) -> None:
        super().__init__()
        self.embedding, self.positions = embedding, nn.Parameter(torch.randn(length, width))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.embedding(inputs) + self.positions


class _FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, states: Tensor) -> Tensor:
        return states + self.down(gelu(self.up(self.norm(states))))


class _Attention(nn.Module):
    def __init__(self, width: int, normalized: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width) if normalized else nn.Identity()
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, states: Tensor) -> Tensor:
        heads = self.mix(self.norm(states)).unflatten(2, (3 * _HEADS, -1)).transpose(1, 2)
        query, key, value = heads.chunk(3, 1)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        return states + self.out(attended.transpose(1, 2).flatten(2))


class _Dilated(nn.Module):
    """Applies a causal convolution of three taps, as one matrix product."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm, self.dilation = nn.LayerNorm(width), dilation
        self.taps, self.out = nn.Linear(3 * width, width), nn.Linear(width, width)

    def forward(self, states: Tensor) -> Tensor:
        padded, length = pad(self.norm(states), (0, 0, 2 * self.dilation, 0)), states.shape[1]
        taps = [padded.narrow(1, tap * self.dilation, length) for tap in range(3)]
        return states + self.out(gelu(self.taps(torch.cat(taps, 2))))


class _Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, states: Tensor) -> Tensor:
        return self.gru(states)[0]


def _embedding(shape: tuple[int, ...], vocabulary: int, width: int) -> nn.Module:
    return nn.Embedding(vocabulary, width) if vocabulary else nn.Linear(shape[-1], width)


def _flattening(shape: tuple[int, ...], vocabulary: int) -> tuple[nn.Module, int]:
    if vocabulary:
        return nn.Sequential(nn.Embedding(vocabulary, 24), nn.Flatten()), 24 * shape[0]
    return nn.Flatten(), math.prod(shape)


def _transformer(s: Settings, shape: tuple[int, ...], vocabulary: int) -> Parts:
    entrance = _Positioned(_embedding(shape, vocabulary, s.width), shape[0], s.width)
    blocks: list[nn.Module] = [
        nn.Sequential(_Attention(s.width, s.normalized), _FeedForward(s.width))
        for _ in range(s.depth)
    ]
    return entrance, blocks, s.width


def _conv(s: Settings, shape: tuple[int, ...], vocabulary: int) -> Parts:
    blocks: list[nn.Module] = [_Dilated(s.width, 2**level) for level in range(s.depth + 2)]
    return _embedding(shape, vocabulary, s.width), blocks, s.width


def _gru(s: Settings, shape: tuple[int, ...], vocabulary: int) -> Parts:
    blocks: list[nn.Module] = [_Recurrent(s.width) for _ in range(1 + s.depth // 3)]
    return _embedding(shape, vocabulary, s.width), blocks, s.width


def _mlp(s: Settings, shape: tuple[int, ...], vocabulary: int) -> Parts:
    entrance, size = _flattening(shape, vocabulary)
    sizes = [size] + [s.width] * (s.depth - 1)
    return entrance, [nn.Sequential(nn.Linear(n, s.width), nn.ReLU()) for n in sizes], s.width


def _residual(s: Settings, shape: tuple[int, ...], vocabulary: int) -> Parts:
    flatten, size = _flattening(shape, vocabulary)
    entrance = nn.Sequential(flatten, nn.Linear(size, s.width))
    return entrance, [_FeedForward(s.width) for _ in range(s.depth)], s.width


def _cnn(s: Settings, shape: tuple[int, ...], vocabulary: int) -> Parts:
    sizes = [shape[0], s.width, *[2 * s.width] * (s.depth + 1)]
    blocks: list[nn.Module] = [
        nn.Sequential(
            nn.Conv2d(sizes[index], size, 3, 2 if index in (1, 3) else 1, 1),
            nn.BatchNorm2d(size) if s.normalized else nn.Identity(),
            nn.ReLU(),
        )
        for index, size in enumerate(sizes[1:])
    ]
    return nn.Identity(), blocks, sizes[-1]


@functools.cache
def _pretrained(name: str, **options: Any) -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(name, dtype=torch.float32, **options)


def _text_encoder(s: Settings, shape: tuple[int, ...], vocabulary: int) -> Parts:
    # Runs that share a device share its generator, so none may draw from it.
    bert = _pretrained(TEXT_ENCODER, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    embeddings, layers = copy.deepcopy((bert.embeddings, bert.encoder.layer))
    return embeddings.requires_grad_(False), list(layers), bert.config.hidden_size


def _image_encoder(s: Settings, shape: tuple[int, ...], vocabulary: int) -> Parts:
    resnet = copy.deepcopy(_pretrained(IMAGE_ENCODER))
    entrance = nn.Sequential(nn.Upsample((48, 48)), resnet.embedder)
    return entrance, list(resnet.encoder.stages), resnet.config.hidden_sizes[-1]


_BUILDERS = {
    "transformer": _transformer,
    "conv": _conv,
    "gru": _gru,
    "mlp": _mlp,
    "residual": _residual,
    "cnn": _cnn,
    "text-encoder": _text_encoder,
    "image-encoder": _image_encoder,
}
