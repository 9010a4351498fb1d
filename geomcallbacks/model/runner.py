"""Running the user's code on copies of the held-out examples, in isolation from training."""

import dataclasses
import weakref
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from geomcallbacks.errors import SetupError, UnmeasurableError, is_out_of_memory, near_matches
from geomcallbacks.interrupts import give_way, signals_deferred

from .data.batches import copied
from .data.drawn import DrawnBatch, halved
from .data.held_out import HeldOut
from .host import Examples, Host
from .huggingface import count_positions_from_mask, is_causal_lm, without_padded_labels
from .isolation.contexts import in_training_mode, isolated
from .isolation.introspection import Variable
from .isolation.randomness import reseed
from .isolation.snapshot import Snapshot
from .isolation.tensors import WriteWatch
from .names import device_of, named_modules, uncompiled
from .objective import MicroBatch, Objective
from .parallel.communicator import Communicator
from .parallel.engines import (
    fsdp2_modules,
    has_engine,
    require_whole_unit,
    resharded,
    restore_heads,
    take_out_engines,
)
from .parallel.gathering import Gathering, Listing, listed
from .parallel.pieces import spread_weights
from .parallel.ranks import ALONE, Ranks
from .steps import Step, StepResult
from .task import Loss

_OWN_STREAM = 1_000_003


@dataclass
class Needs:
    """Holds what dry runs have shown that a pass needs of its isolation."""

    written: frozenset[int] = frozenset()
    """The parameters and large tensors that it writes to, by id."""
    writes_real_weights: bool = False
    """Whether it writes to the real weights, past their stand-ins."""
    autocast: bool = False
    """Whether the model fails without training's."""
    older_cudnn_flag: bool = False
    positions_from_mask: bool = False
    heads_split: int = 1
    """By what the user has divided the numbers of heads, for tensor parallelism."""
    engine: str | None = None
    """Why it has to run through the engine that has sharded it, and not on gathered weights."""


class Isolation(NamedTuple):
    """Holds what an isolated model runs with."""

    snapshot: Snapshot
    comm: Communicator
    gathering: Gathering | None


class Runner:
    """Runs the user's code on a model and copies of its examples.

    Attributes:
        root: The user's module, of which ``module`` is the part that is measured.
        user_steps: The user's code that computes the loss, by name.
        autocast: The dtype of training's.
        sharded: Whether an engine has spread its weights over the ranks.
        talks: Whether a pass talks to the other ranks, so that all must make the same passes.
        generators: The model's own, as of the latest isolation.
        classes: Those of all that it holds, likewise.
        flags: The globals that it set to ``True``, likewise.
        ran_out_of_memory: Whether the user's code ever did, even where that was caught.
        fault: Why it can't be run as its weights are now.
    """

    def __init__(self, host: Host, spec: HeldOut, drawn: Examples, needs: Needs) -> None:
        root = self.root = host.module
        self.host, self.spec, self.drawn, self.needs = host, spec, drawn, needs
        self.user_steps, self.autocast = host.steps(), host.half_precision()
        self.module = _submodule(root, spec.model)
        self.sharded, self.talks = bool(spread_weights(root)), bool(needs.engine)
        self._has_engine = self.sharded or (host.ranks.size > 1 and has_engine(root))
        if needs.engine:
            require_whole_unit(root, self.module)
        # Not the seed itself, with which a user may have made the data: noise would equal it.
        self.noise_seed = spec.seed + _OWN_STREAM
        self.generators: list[Any] = []
        self.classes: Collection[type] = ()
        self.flags: Collection[Variable] = ()
        self.ran_out_of_memory = False
        self.fault: str | None = None
        self._buffers: Mapping[str, Tensor] = {}
        self._derived: Any = weakref.WeakKeyDictionary()
        self._masks_labels = spec.targets is None and is_causal_lm(self.module)
        self._listing: Listing | None = None

    @property
    def lockstep(self) -> bool:
        """Whether all ranks must isolate it together."""
        return self.sharded or self.talks

    @contextmanager
    def listed(self) -> Iterator[Listing]:
        """Makes a sharded model list its parameters as it would in one process."""
        if self._listing or self.needs.engine or not self.sharded:
            yield self._listing or Listing({}, {})
            return
        try:
            with signals_deferred(), listed(self.root) as self._listing:
                yield self._listing
        finally:
            self._listing = None

    @contextmanager
    def isolated(
        self, writable: Iterable[Tensor] = (), keeps_tf32: bool = False, ranks: Ranks = ALONE
    ) -> Iterator[Isolation]:
        """Isolates the model, so that it may be run. ``writable`` parameters may be modified.

        The ``ranks`` enter and leave together. All do if they gather its weights.
        """
        if self.fault:
            raise UnmeasurableError(self.fault)
        needs = self.needs
        watch = WriteWatch(self.root) if needs.writes_real_weights else nullcontext()
        with ExitStack() as stack:
            listing = stack.enter_context(self.listed())
            comm = Communicator.among(ranks, device := device_of(self.root))
            comm = Communicator(torch.distributed.group.WORLD, device) if listing.pieces else comm
            stack.enter_context(comm.together())
            # One rank can drop a pass that all make together only if it can tell the others.
            stack.enter_context(signals_deferred(() if self.talks else None))
            fsdp2 = fsdp2_modules(self.root) if self.sharded else []
            stack.enter_context(resharded(fsdp2))
            isolation = isolated(
                self.root,
                *self.host.helpers(),
                seed=self.spec.seed,
                copied=needs.written | set(map(id, writable)),
                stand_ins=listing.stand_ins,
                older_cudnn_flag=needs.older_cudnn_flag,
                training=self.spec.training,
                keeps_tf32=keeps_tf32,
            )
            snapshot = stack.enter_context(isolation)
            self.generators, self.classes = snapshot.generators, snapshot.classes
            self.flags = snapshot.variables.flags
            if self.user_steps:
                stack.enter_context(self.host.stepping())
            stack.enter_context(resharded(fsdp2))  # while FSDP still sees the stand-ins
            stack.enter_context(self.host.evaluating(self.spec))
            if needs.autocast:  # cached casts would hide that a sampler has moved the weights
                stack.enter_context(torch.autocast(device.type, self.autocast, cache_enabled=False))
            for name, value in self._buffers.items():
                self.root.get_buffer(name).copy_(value)
            if needs.positions_from_mask:
                count_positions_from_mask(self.module)
            if self._has_engine and not needs.engine:
                restore_heads(self.root, needs.heads_split)
                take_out_engines(self.root)
            gathering = None
            if listing.pieces:
                gathering = stack.enter_context(Gathering(self.root, comm, listing.pieces))
            with watch:
                yield Isolation(snapshot, comm, gathering)

    @contextmanager
    def dry_run(self) -> Iterator[WriteWatch]:
        """Isolates the model for code that may write to any weight, and watches the writes."""
        watch = WriteWatch(self.root)
        with self.noting_memory(), self.isolated() as isolation:
            watch.watch(isolation.snapshot.tensors.large)
            with nullcontext() if self.needs.engine else watch:
                yield watch

    @contextmanager
    def noting_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.ran_out_of_memory |= is_out_of_memory(error)
            raise

    def halve(self) -> bool:
        """Splits each micro-batch in two, unless none has two examples."""
        earlier, self.drawn = self.drawn, halved(self.drawn)
        return self.drawn is not earlier

    def buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that a checkpoint would hold. The others are caches."""
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in self.root.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if type(buffer) is Tensor and name not in module._non_persistent_buffers_set
        }

    @contextmanager
    def using_buffers(self, buffers: Mapping[str, Tensor] | None) -> Iterator[None]:
        """Makes isolated passes within the block see these values of ``buffers``."""
        self._buffers = buffers or {}
        try:
            yield
        finally:
            self._buffers = {}

    def step(self, name: str, function: Callable[[Any], Any], training: bool = False) -> Step:
        """Returns a step that calls the function as the training loop would."""

        def run(data: Any) -> Any:
            give_way()
            with self.noting_memory(), ExitStack() as stack:
                if training:
                    stack.enter_context(in_training_mode(self.root))
                if training or self.spec.training:
                    stack.enter_context(torch.enable_grad())
                if self.host.sets_default_dtype:
                    stack.callback(torch.set_default_dtype, default := torch.get_default_dtype())
                    # That of the weights as they are now: a pass with derivatives widens them.
                    real = (each for each in self.module.parameters() if each.is_floating_point())
                    torch.set_default_dtype(next((each.dtype for each in real), default))
                return function(data)

        return Step(name, run)

    def result_of(self, batch: MicroBatch, step: Step) -> StepResult:
        """Returns what a step gives for a micro-batch. It is run unless it has been."""
        if step not in batch.results:
            batch.results[step] = step.run(self.fresh_copy(batch).data)
        return batch.results[step]

    def loss(self, batch: MicroBatch) -> Loss:
        """Returns a micro-batch's held-out loss."""
        step = batch.objective.loss or batch.objective.forward
        return batch.loss_in(step, self.result_of(batch, step))

    def on_device(self, drawn: DrawnBatch, first: int, group_index: int) -> Any:
        """Returns a copy on the device, since a pass may modify its batch. Call when isolated."""
        # Random batch-transfer hooks give the same result, whatever else was measured.
        reseed(self.noise_seed + first, device_of(self.root))
        data = self.host.transfer(copied(drawn.data), None if drawn.is_transferred else group_index)
        if self._masks_labels and isinstance(data, MutableMapping) and "labels" in data:
            data["labels"] = without_padded_labels(data)
        return data

    def handles(self, group: str, objective: Objective) -> Iterator[MicroBatch]:
        """Yields a group's micro-batches without their data, for ``fresh_copy``."""
        group_index, first = list(self.drawn).index(group), 0
        for index, drawn in enumerate(self.drawn[group]):
            yield MicroBatch(None, drawn.examples, None, first, group_index, index, objective)
            first += drawn.examples

    def batches(
        self, group: str, objective: Objective, start: int = 0, stride: int = 1
    ) -> Iterator[MicroBatch]:
        return map(self.fresh_copy, islice(self.handles(group, objective), start, None, stride))

    def fresh_copy(self, batch: MicroBatch, rows: Sequence[int] | None = None) -> MicroBatch:
        """Returns a micro-batch as it was before any pass over it, or some of its examples."""
        drawn = list(self.drawn.values())[batch.group_index][batch.index]
        drawn = drawn if rows is None else drawn.take(rows)
        data = self.on_device(drawn, batch.first, batch.group_index)
        fresh = dataclasses.replace(batch, data=data, examples=drawn.examples, scored=None)
        return batch.objective.read_targets(fresh, self._derived.setdefault(drawn, {}))


def _submodule(root: nn.Module, path: str | None) -> nn.Module:
    if path is None:
        return root
    modules = named_modules(root, aliases=True)
    if uncompiled(path) not in modules:
        raise SetupError(f"HeldOut(model={path!r}) names no module. {near_matches(path, modules)}")
    return modules[uncompiled(path)]


@contextmanager
def explained(action: str, remedy: str) -> Iterator[None]:
    """Turns a failure of a function that the user gave into an error with the line to write."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"{action} on held-out data failed with {type(error).__name__}: {error}\n"
            f"Say how to do it with HeldOut({remedy})."
        ) from error
