"""A group's loss as a function of one flat vector of weights."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from geomcallbacks.errors import SetupError

from ..bound import BoundModel
from ..data.batches import tensors_in
from ..huggingface import keep_checkpointing, plain_attention
from ..isolation.randomness import private_randomness
from ..objective import MicroBatch
from ..parallel.communicator import Communicator
from ..parallel.gathering import Gathering
from ..parallel.ranks import ALONE, Ranks
from ..task import Loss, Targets
from .differentiable import SavedBytes, differentiable, widen_and_freeze, widen_batch, widened

_CACHED_BATCH_BYTES = 2**26


class Part(NamedTuple):
    """Names a micro-batch, or some rows of it. Its loss counts ``share`` times."""

    index: int  # type: ignore[assignment]
    rows: tuple[int, ...] | None = None
    share: float = 1.0


@contextmanager
def landscape_of(
    model: BoundModel,
    group: str,
    names: Sequence[str],
    least: torch.dtype = torch.float32,
    ranks: Ranks = ALONE,
) -> Iterator["Landscape"]:
    """Isolates the model, and yields its landscape over the named parameters.

    Its precision is at ``least`` this. The ``ranks`` enter together, or all if it is sharded.
    """
    root = model.root
    with ExitStack() as stack:
        spread = stack.enter_context(model.listed()).pieces
        originals = set(map(id, (*root.parameters(), *root.buffers())))
        _, comm, gathering = stack.enter_context(model.isolated(ranks=ranks))
        listed = dict(model.module.named_parameters(remove_duplicate=False))
        leaves: list[Tensor] = [listed[name] for name in names]
        for name, leaf in zip(names, leaves, strict=True):
            if id(leaf) in originals and id(leaf) not in spread:
                raise SetupError(
                    f"Parameter {name!r} is in a TorchScript module, where it can't be replaced "
                    "by a copy. Use the eager module, or leave it out with parameters=[...]."
                )
        widen_and_freeze(root, originals, least)
        keep_checkpointing(root)
        stack.enter_context(plain_attention(root, may_fuse=True))
        if gathering:
            leaves = gathering.differentiate(leaves, partial(widened, least=least))
            stack.enter_context(saved_tensors_hooks(gathering.pack, gathering.unpack))
        with differentiable(root):
            yield Landscape(model, group, leaves, least, comm, gathering)


class Landscape:
    """Computes losses and gradients of the model's stand-in parameters on a group.

    Of a sharded model, leaves and vectors are this rank's slices, and a gradient is the sum of
    what all ranks ask for at that moment.

    Attributes:
        leaves: The chosen parameters.
        examples: How many each micro-batch has.
    """

    def __init__(
        self,
        model: BoundModel,
        group: str,
        leaves: list[Tensor],
        least: torch.dtype,
        comm: Communicator,
        gathering: Gathering | None,
    ) -> None:
        self.model, self.leaves = model, leaves
        self.comm, self.gathering = comm, gathering
        self._sizes = [leaf.numel() for leaf in leaves]
        self.size, self.device = sum(self._sizes), comm.device if gathering else leaves[0].device
        self.dtype = max((leaf.dtype for leaf in leaves), key=lambda dtype: dtype.itemsize)
        self._least = least
        self._start = [leaf.requires_grad_().data for leaf in leaves]
        self._group, self._room = model.groups[group], _CACHED_BATCH_BYTES
        self._handles = list(model.handles(group, self._group.objective))
        self._cached: dict[int, tuple[MicroBatch, list[tuple[int, int]]] | None] = {}
        self._empty: dict[tuple[int, tuple[int, ...] | None], bool] = {}
        self.examples = [handle.examples for handle in self._handles]

    @cached_property
    def center(self) -> Tensor:
        """The weights as they are in training."""
        return self.flat(self._start)

    @property
    def whole(self) -> list[Part]:
        return [Part(index) for index in range(len(self.examples))]

    def total(self, partial: Tensor) -> Tensor:
        """Completes a sum over this rank's slice of some vectors."""
        return self.comm.sum(partial) if self.gathering else partial

    def norm(self, vector: Tensor) -> float:
        return float(self.total(vector.norm().square()).sqrt())

    def own_parts(self, parts: Sequence[Part]) -> list[Part]:
        """Returns this rank's parts. If sharded, all have targets, and every rank has as many."""
        comm = self.comm
        if self.gathering:
            parts = list(itertools.compress(parts, self.weights(parts).tolist())) or parts[:1]
            parts = [*parts, *[parts[0]._replace(share=0.0)] * (-len(parts) % comm.size)]
        return list(parts[comm.rank :: comm.size])

    def weights(self, parts: Sequence[Part]) -> Tensor:
        """Returns how many targets, or examples, each part's loss is a sum over."""
        task, targets = self._group.objective.task, self._group.targets
        if task and targets is not None and not callable(self.model.spec.loss):
            by_batch = targets.split(self.examples)
            chosen = (by_batch[i] if rows is None else by_batch[i][[*rows]] for i, rows, _ in parts)
            return torch.stack([task.weight(Targets(each, None)) for each in chosen]).float()
        found = torch.zeros(len(parts), device=self.device)
        with torch.no_grad():
            for place in range(self.comm.rank, len(parts), self.comm.size):
                index, rows, _ = parts[place]
                counted = self.loss if callable(self.model.spec.loss) else self.batch
                found[place] = counted(index, rows).weight
        return self.comm.sum(found)

    def counting(self) -> SavedBytes:
        """Counts what graphs hold besides the weights."""
        if self.gathering:
            return SavedBytes((), self.gathering.pack, self.gathering.unpack)
        return SavedBytes(self.model.module.parameters())

    def flat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.reshape(-1).to(self.device) for part in parts])

    def parts(self, vector: Tensor) -> list[Tensor]:
        """Views shaped like the leaves. Axes before the last stay in front."""
        return [
            part.reshape((*vector.shape[:-1], *leaf.shape)).to(leaf)
            for part, leaf in zip(vector.split(self._sizes, -1), self.leaves, strict=True)
        ]

    def accumulate(self, total: Tensor | None, parts: Sequence[Tensor]) -> Tensor:
        """Adds to a flat vector in place, or starts one."""
        if total is None:
            return self.flat(parts)
        for piece, part in zip(total.split(self._sizes), parts, strict=True):
            piece.view(part.shape).add_(part.to(self.device))
        return total

    def batch(self, index: int, rows: tuple[int, ...] | None = None) -> MicroBatch:
        if rows is None and (cached := self._cached.get(index)):
            if _versions(cached[0]) == cached[1]:
                return cached[0]
            self._cached[index] = None  # the model modifies its input
        batch = self.model.fresh_copy(self._handles[index], rows)
        batch = widen_batch(batch, self._least, self.device)
        if rows is None and index not in self._cached:
            self._room -= sum(tensor.nbytes for tensor in tensors_in(batch.data))
            self._cached[index] = (batch, _versions(batch)) if self._room > 0 else None
        return batch

    def loss(self, index: int, rows: tuple[int, ...] | None = None, share: float = 1.0) -> Loss:
        """Computes a part's loss, with the same random numbers each time."""
        batch = self.batch(index, rows)
        if self.gathering:
            self.gathering.forget()
        torch.clear_autocast_cache()  # a model's own autocast block would reuse earlier weights
        seed = self.model.spec.seed + batch.first + (rows[0] if rows else 0)
        with private_randomness(seed, self.model.generators, [self.device]):
            loss = batch.loss()
        if (index, rows) not in self._empty:
            self._empty[index, rows] = bool(loss.weight == 0)
        if self._empty[index, rows]:  # a mean over nothing can have NaN for a gradient
            return Loss(0 * self.leaves[0].sum(), loss.weight)
        if torch.is_grad_enabled() and not loss.total.requires_grad:
            raise SetupError(
                "The loss doesn't depend on the chosen parameters. Choose others with "
                "parameters=[...], or give HeldOut a loss that isn't detached or under no_grad."
            )
        return loss if share == 1 else Loss(loss.total * share, loss.weight * share)

    def loss_and_grad(self, part: Part, at: Tensor | None = None) -> tuple[Loss, Tensor]:
        """Returns the summed loss and its flat gradient, ``at`` these weights or the centre."""
        self._move_to(self._start if at is None else self.parts(at))
        total, weight = self.loss(*part)
        gradient = self.flat(self.gradient(total))
        self._move_to(self._start)
        return Loss(total.detach(), weight.detach()), gradient

    def _move_to(self, parts: Sequence[Tensor]) -> None:
        for leaf, part in zip(self.leaves, parts, strict=True):
            leaf.data = part

    def was_empty(self, index: int) -> bool:
        """Returns whether the micro-batch's loss turned out to be over no targets."""
        return self._empty.get((index, None), False)

    def gradient(self, scalar: Tensor, create_graph: bool = False) -> list[Tensor]:
        """Returns the gradient of each leaf, with zeros for those that weren't used."""
        found = torch.autograd.grad(
            scalar, self.leaves, create_graph=create_graph, materialize_grads=True
        )
        # In older releases of torch, those zeros require a gradient.
        return [(part if create_graph else part.detach()).to_dense() for part in found]


def _versions(batch: MicroBatch) -> list[tuple[int, int]]:
    return [(id(tensor), tensor._version) for tensor in tensors_in(batch.data)]
