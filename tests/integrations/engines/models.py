"""A small language model, and the ways in which tensor parallelism is applied to it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import scaled_dot_product_attention

WIDTH, VOCABULARY = 24, 15


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads = 4
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        # With too few heads this gives another result, and no error.
        parts = (
            f(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = scaled_dot_product_attention(*parts, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.ReLU(), nn.Linear(40, WIDTH))
        nn.init.constant_(self.mlp[0].bias[30:], -9)  # dead, and all on the second rank

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


class Language(nn.Module):
    def __init__(self, is_tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def split_by_sequence(net, mesh):
    """Leaves each rank half of every block's output, and half of the heads."""
    whole, by_position = Replicate(), Shard(1)
    outer = {
        "embed": RowwiseParallel(input_layouts=whole, output_layouts=by_position),
        "head": ColwiseParallel(input_layouts=by_position, output_layouts=whole),
    }
    for block in net.blocks:
        plan = {f"attention.{name}": ColwiseParallel() for name in "qkv"} | {
            "first_norm": SequenceParallel(),
            "second_norm": SequenceParallel(),
            "attention": PrepareModuleInput(input_layouts=by_position, desired_input_layouts=whole),
            "attention.out": RowwiseParallel(output_layouts=by_position),
            "mlp.0": ColwiseParallel(input_layouts=by_position),
            "mlp.2": RowwiseParallel(output_layouts=by_position),
        }
        block.attention.n_heads //= mesh.size()
        parallelize_module(block, mesh, plan)
    return parallelize_module(net, mesh, outer)


class _Summed(torch.autograd.Function):
    """Sums over the ranks in one direction, and passes the other through."""

    @staticmethod
    def forward(ctx, x, is_forward):
        ctx.is_forward = is_forward
        if is_forward:
            dist.all_reduce(x := x.clone())
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        if not ctx.is_forward:
            dist.all_reduce(gradient := gradient.clone())
        return gradient, None


class _RowWise(nn.Linear):
    def forward(self, x):
        return _Summed.apply(x @ self.weight.T, True) + self.bias


def split_by_hand(net):
    """Splits each MLP as Megatron does: into plain parameters, of which nothing is declared."""
    own = slice(20 * dist.get_rank(), 20 * dist.get_rank() + 20)
    for block in net.blocks:
        first, _, second = block.mlp
        first.weight.data, first.bias.data = first.weight.data[own], first.bias.data[own]
        second.weight.data, second.__class__ = second.weight.data[:, own].clone(), _RowWise
        block.mlp.register_forward_pre_hook(lambda _, args: _Summed.apply(args[0], False))
    return net


def text(count, seed):
    tokens = torch.randint(VOCABULARY, (count, 9), generator=torch.Generator().manual_seed(seed))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
