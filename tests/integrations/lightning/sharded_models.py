"""A language model with what makes sharding hard, and a count of the weights that are whole."""

import torch
from kit import Classifier
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from geomcallbacks import LLC, GradientRank, HeldOut, HessianSpectrum, RankMe, TaskAccuracy
from geomcallbacks.model.parallel.gathering import Gathering

WIDTH, VOCABULARY = 9, 11  # odd, so that the shards are uneven


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.rare = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(1))  # the second rank's shard is empty

    def forward(self, x, is_rare):
        mixed = scaled_dot_product_attention(*self.mix(self.norm(x)).chunk(3, -1), is_causal=True)
        if is_rare.any():  # so the ranks' graphs differ
            mixed = mixed + self.rare(x) * is_rare[:, None, None]
        return x + self.gain * mixed.tanh()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.blocks[1].mix.requires_grad_(False)

    def forward(self, tokens):
        x, is_rare = self.embed(tokens), tokens[:, 0] == 0
        for block in self.blocks[:-1]:
            x = block(x, is_rare)
        return self.head(checkpoint(self.blocks[-1], x, is_rare, use_reentrant=False))


class Tempered(Classifier):
    """It has a weight outside FSDP."""

    def __init__(self):
        super().__init__(Language)
        self.temperature = nn.Parameter(torch.tensor(3.0))

    def forward(self, tokens):
        return self.net(tokens) / self.temperature

    def training_step(self, batch, _=None):
        batch[0][0, 0] = 0 if self.training else batch[0][0, 0]
        return cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def validation_step(self, batch, _):
        return cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.05)


class ShardedTempered(Tempered):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        for part in (*self.net.blocks, self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])
        register_fsdp_forward_method(self.net, "forward")


def text():
    """Of the six held-out micro-batches one is short, and one has no targets."""
    tokens = torch.randint(VOCABULARY, (21, 6), generator=torch.Generator().manual_seed(5))
    inputs, targets = tokens[:, :-1], tokens[:, 1:].clone()
    training = DataLoader(TensorDataset(inputs, targets.clone()), 4)
    targets[4:8], targets[10, 2:] = -100, -100
    return training, DataLoader(TensorDataset(inputs, targets), 4)


def measures():
    options = {"every": 100, "strict": True}
    lean = {"smallest": False, "trace_probes": 0, "density_probes": 0, "tolerance": 0.01, **options}
    few = HeldOut(text()[1], size=4, batch_size=2)
    density = {"nbeta": 300, "localization": 5000, "step_size": 2e-4}
    return [
        HessianSpectrum(k=2, **lean),
        HessianSpectrum(few, name="gn", k=1, curvature="gauss_newton", memory_gb=0, **lean),
        HessianSpectrum(few, name="gain", parameters="*.0.gain", k=1, **options),
        GradientRank(**options),
        GradientRank(few, name="sketched", memory_gb=0, **options),
        LLC(chains=2, burn_in=6, draws=24, **density, **options),
        RankMe(**options),
        TaskAccuracy(**options),
    ]


def failing():
    """The second rank runs out of memory, in the midst of the model, once training has begun."""

    def refuse(*_):
        raise MemoryError("only here")

    def forward(module, batch):
        if module.global_rank == 1 and module.global_step:
            module.net.blocks[2].register_forward_pre_hook(refuse)
        return module(batch[0])

    held_out = HeldOut(text()[1], size=8, forward=forward)
    return [
        HessianSpectrum(held_out, every=100, k=1, max_products=2, density_probes=0, trace_probes=0),
        GradientRank(held_out, every=100),
        RankMe(held_out, every=100),
    ]


class WholeWeights:
    """The most numbers that were alive at once in gathered weights, those in graphs included."""

    def __init__(self):
        self.peak, alive, gather = 0, [], Gathering._gathered

        def counted(gathering, number):
            weights = gather(gathering, number)
            alive.extend((StorageWeakRef(x.untyped_storage()), x.numel()) for x in weights)
            alive[:] = [each for each in alive if not each[0].expired()]
            self.peak = max(self.peak, sum(size for _, size in alive))
            return weights

        Gathering._gathered = counted
