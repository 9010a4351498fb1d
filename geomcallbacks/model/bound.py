"""A model bound to its held-out examples: the one object that measures look at."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.interrupts import signals_deferred

from .activations.layers import LayerIndex
from .activations.padding import PaddingWatch
from .activations.pooling import Activation, Pool, choose_pool, lines_up
from .activations.tracing import OUTPUT, Site, Trace, hooked, traced
from .data.batches import first_tensor, take
from .data.fingerprints import fingerprint
from .data.held_out import HeldOut
from .data.sampling import Drawn
from .data.target_checks import doubt_about_loss, stacked, why_misfit
from .data.targets import IGNORE, main_output
from .huggingface import count_positions_from_mask
from .isolation.modules import isolated
from .isolation.randomness import reseed
from .isolation.writes import WriteWatch
from .losses import LossSource
from .names import device_of, named_modules, uncompiled
from .objective import MicroBatch, Objective
from .sharding import require_supported, require_whole_unit, resharded, sharded_modules

_COUPLING = 0.01  # relative; above the rounding of bf16


@dataclass(frozen=True)
class Setting:
    """What the training loop does around a forward pass."""

    transfer: Callable[[Any, int], Any]
    """Moves a batch of the group with this index to the model's device."""
    evaluating: Callable[[], AbstractContextManager[Any]]
    """Entered inside the isolation, to tell the user's code that this is not training."""
    doubt: str | None
    """Why the loop's loss may not be the one that is inferred."""
    helpers: Sequence[Any]
    """Objects whose state is restored along with the model's."""
    sets_default_dtype: bool


@dataclass(frozen=True)
class Group:
    """What the rehearsal found out about one group."""

    name: str
    examples: int
    targets: Tensor | None
    """All of them, on the CPU, with shorter sequences padded by -100 (classes) or NaN."""
    loss: LossSource | None
    misfit: str | None
    """Why the output can't be scored against the targets, if it can't."""
    doubt: str | None
    """Why the default loss may not be the one that the model is trained on."""
    coupled: bool
    """Whether an example's loss depends on the others in its micro-batch, as in InfoNCE."""


class BoundModel:
    """Runs a model on held-out examples, in isolation from training.

    It rehearses the model on each group, so that whatever can't work fails before training.

    Attributes:
        root: The user's module, of which ``module`` is the part that is measured.
        layers: The places where activations can be read.
    """

    def __init__(
        self, root: nn.Module, spec: HeldOut, drawn: Mapping[str, list[Drawn]], setting: Setting
    ) -> None:
        self.spec = spec
        self.module = _submodule(root, spec.model)
        self.objective = Objective(root, self.module, spec, setting.sets_default_dtype)
        self.groups: dict[str, Group] = {}
        require_supported(root)
        require_whole_unit(root, self.module)
        self._sharded = sharded_modules(root)
        self.lockstep = bool(self._sharded)
        """Whether a pass talks to the other processes, so that all must make it together."""
        self.root, self._drawn, self._setting = root, drawn, setting
        self._padding = PaddingWatch(self.module)
        self._written: set[int] = set()
        self._reads_cudnn_flag = False
        self.generators: list[Any] = []
        """The model's own, as of the latest isolation."""
        self._pools: dict[str, Pool] = {}
        self._first_run: dict[str, str] = {}
        self._buffers: Mapping[str, Tensor] = {}
        self._lined_up: set[str] = set()
        self._fingerprints: dict[str, float] = {}
        trace = Trace(0)
        for name in drawn:
            found = self._rehearse_until_settled(name)
            trace.sites = trace.sites | found.sites | trace.sites
            trace.last_leaf = trace.last_leaf or found.last_leaf
        labelled = any(group.targets is not None for group in self.groups.values())
        self.layers = LayerIndex(self.module, trace, path=spec.model, labelled=labelled)

    @contextmanager
    def isolated(self, copied: Iterable[nn.Parameter] = ()) -> Iterator[None]:
        """The block in which the model may be run. ``copied`` parameters may be modified in it."""
        private = self._written | set(map(id, copied))
        isolation = isolated(
            self.root,
            *self._setting.helpers,
            seed=self.spec.seed,
            copies=lambda parameter: id(parameter) in private,
            older_cudnn_flag=self._reads_cudnn_flag,
        )
        with (
            signals_deferred(() if self.lockstep else None),  # one rank can't drop a common pass
            resharded(self._sharded),
            isolation as self.generators,
            resharded(self._sharded),  # again, while FSDP still sees the stand-ins
            self._setting.evaluating(),
        ):
            for name, value in self._buffers.items():
                self.root.get_buffer(name).copy_(value)
            if self.spec.forward is None:
                count_positions_from_mask(self.module)
            yield

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that a checkpoint would hold. The others are caches."""
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in self.root.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if type(buffer) is Tensor and name not in module._non_persistent_buffers_set
        }

    @contextmanager
    def using_buffers(self, buffers: Mapping[str, Tensor] | None) -> Iterator[None]:
        """Within this block, isolated passes see these values of :meth:`buffers`."""
        self._buffers = buffers or {}
        try:
            yield
        finally:
            self._buffers = {}

    def micro_batches(self, group: str, start: int = 0, stride: int = 1) -> Iterator[MicroBatch]:
        """Fresh copies, since a forward pass may modify its batch. Call when isolated."""
        group_index, first = list(self._drawn).index(group), 0
        for index, drawn in enumerate(self._drawn[group]):
            if index % stride == start:
                yield self._with_scored(self._on_device(drawn, first, group_index, index), group)
            first += drawn.examples

    def fresh_copy(self, batch: MicroBatch, rows: Sequence[int] | None = None) -> MicroBatch:
        """A micro-batch as it was before any pass over it, or some of its examples."""
        drawn = list(self._drawn.values())[batch.group_index][batch.index]
        if rows is not None:
            drawn = Drawn(take(drawn.data, list(rows), drawn.examples), len(rows))
        return self._on_device(drawn, batch.first, batch.group_index, batch.index)

    def _with_scored(self, batch: MicroBatch, group: str) -> MicroBatch:
        known = self.groups[group].targets if group in self.groups else None
        if known is None or batch.targets is None or known.is_floating_point():
            return batch
        own = known[batch.first : batch.first + batch.examples, : batch.targets.shape[1]]
        return dataclasses.replace(batch, scored=own != IGNORE)

    def _on_device(self, drawn: Drawn, first: int, group_index: int, index: int) -> MicroBatch:
        # Random batch-transfer hooks give the same result, whatever else was measured.
        reseed(self.spec.seed + first, device_of(self.root))
        data = self._setting.transfer(copy.deepcopy(drawn.data), group_index)
        return self.objective.micro_batch(data, drawn.examples, first, group_index, index)

    def run(
        self, batch: MicroBatch, sites: Iterable[Site], read: Callable[[Activation], None]
    ) -> Any:
        """Run the model, and pass each site's activation to ``read`` as it appears."""
        sites = list(sites)
        with self._padding.masks(batch.data) as masks, ExitStack() as stack:

            def report(site: Site, value: Any) -> None:
                if (tensor := first_tensor(value)) is not None:
                    read(Activation(site, tensor, batch, masks))

            for site in sites:
                if site.module is not None:
                    stack.enter_context(hooked(site.module, site.is_input, partial(report, site)))
            output = self.objective.forward(batch)
            for site in sites:
                if site.module is None:
                    report(site, main_output(output))
        return output

    def pool(self, site: Site) -> Pool:
        return self._pools[site.name] if self.spec.pool == "auto" else self.spec.pool

    def lines_up_with_targets(self, site: Site) -> bool:
        """Whether the site has a row for each target, after pooling if there is one an example."""
        return site.name in self._lined_up

    def fingerprint(self, group: str) -> float:
        """Of a group's examples."""
        if group not in self._fingerprints:
            self._fingerprints[group] = fingerprint(self._drawn[group])
        return self._fingerprints[group]

    def describe(self) -> dict[str, str]:
        """What was given or inferred about data, forward, targets and loss."""
        sizes = [f"{group.name} ({group.examples})" for group in self.groups.values()]
        more = f" and {len(sizes) - 6} more groups" if len(sizes) > 6 else ""
        return {"examples": ", ".join(sizes[:6]) + more, **self._first_run}

    def _rehearse_until_settled(self, name: str) -> Trace:
        """Again, if the first try shows that the model needs more of its isolation."""
        needs = len(self._written), self._reads_cudnn_flag
        try:
            trace = self._rehearse(name)
        except SetupError as error:
            if self._reads_cudnn_flag or "allow_tf32" not in str(error.__cause__):
                raise
            self._reads_cudnn_flag = True
        if needs != (len(self._written), self._reads_cudnn_flag):
            return self._rehearse_until_settled(name)
        return trace

    def _rehearse(self, name: str) -> Trace:
        if not sum(drawn.examples for drawn in self._drawn[name]):
            raise SetupError(f"Group {name!r} has no examples. Give it some, or leave it out.")
        watch, coupled = WriteWatch(self.root), False
        with self.isolated():
            with _explained(f"Preparing a batch of group {name!r}", "targets=lambda batch: ..."):
                batch = next(self.micro_batches(name))
                targets = stacked([each.targets for each in self.micro_batches(name)])
            forward = self.objective.describe_forward(batch.data)
            described = self.objective.describe_targets(batch.data)
            causal = self.objective.predicts_next_token(batch)
            with nullcontext() if self._sharded else watch:
                with (
                    _explained(f"Running {forward}", "forward=lambda module, batch: ..."),
                    traced(self.module, batch.examples) as trace,
                ):
                    output = self.objective.forward(batch)
                if self.objective.has_own_loss:
                    with _explained("Computing the loss", "loss=lambda module, batch: ..."):
                        coupled = self._couples_examples(batch)
        self._written |= watch.written
        self.lockstep |= watch.saw_collective
        trace.sites.pop(OUTPUT, None)
        trace.record(OUTPUT, None, False, main_output(output))
        for site in trace.sites.values():
            self._pools.setdefault(site.name, choose_pool(site, batch, causal))
            if batch.targets is not None and lines_up(site, batch.targets):
                self._lined_up.add(site.name)
        loss = self.objective.loss_source(batch, output)
        examples = sum(drawn.examples for drawn in self._drawn[name])
        misfit = why_misfit(output, batch.targets, targets)
        doubt = None if self.objective.has_own_loss else self._setting.doubt
        if loss and loss.is_guessed and not misfit:
            doubt = doubt_about_loss(output, batch.targets) or doubt
        self.groups[name] = Group(name, examples, targets, loss, misfit, doubt, coupled)
        self._first_run = self._first_run or {
            "forward": forward,
            "targets": described,
            "loss": loss.value if loss else "none",
        }
        return trace

    def _couples_examples(self, batch: MicroBatch) -> bool:
        """A loss of separate examples is the same if each of them is there twice."""
        once = self.objective.loss(self.fresh_copy(batch))
        try:
            twice = self.objective.loss(self.fresh_copy(batch, [*range(batch.examples)] * 2))
        except Exception:  # it is written for one batch size
            return True
        a, b = (float(loss.total / loss.weight) for loss in (once, twice))
        return abs(a - b) > _COUPLING * max(abs(a), abs(b))


def _submodule(root: nn.Module, path: str | None) -> nn.Module:
    if path is None:
        return root
    modules = named_modules(root, aliases=True)
    if uncompiled(path) not in modules:
        raise SetupError(f"HeldOut(model={path!r}) names no module. {near_matches(path, modules)}")
    return modules[uncompiled(path)]


@contextmanager
def _explained(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"{action} on held-out data failed with {type(error).__name__}: {error}\n"
            f"Say how to do it with HeldOut({remedy})."
        ) from error
