"""One forward pass over a group, from which every due measure collects what it needs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from geomcallbacks.errors import describe_error, without_locals
from geomcallbacks.interrupts import GaveWay
from geomcallbacks.model import Activation, BoundModel, Group, MicroBatch, Ranks, Site
from geomcallbacks.model.parallel.communicator import OtherRankError
from geomcallbacks.model.rounding import Rounding, RoundingWatch, is_worth_rounding


@dataclass(eq=False)
class Collector:
    """Reduces what the pass produces, one micro-batch at a time.

    Each rank sees some of the micro-batches, and the first rank then gets the ``parts`` of all.

    Attributes:
        parts: Tensors in plain containers, by a key that sorts, such as ``batch.index``.
    """

    model: BoundModel
    group: Group
    parts: dict[Any, Any] = field(default_factory=dict, init=False)

    needs_forward = True
    may_round = False
    """True if a pass in training's precision will do, as long as it ``withstands`` that."""

    @property
    def sites(self) -> Sequence[Site]:
        """The layers whose outputs it reads."""
        return ()

    @property
    def can_merge(self) -> bool:
        """Whether the ranks' ``state`` is enough, without another pass on the first."""
        return True

    def watching(self, batch: MicroBatch) -> AbstractContextManager[None]:
        """Returns a context that is open while the model runs on a micro-batch."""
        return nullcontext()

    def read(self, activation: Activation) -> None:
        """Takes in a layer's output, as one of ``sites`` runs."""

    def score(self, batch: MicroBatch, output: Any) -> None:
        """Takes in a micro-batch and the model's output for it."""

    def finish(self, ranks: Ranks) -> None:
        """Does this rank's share of any other work, after the pass and outside isolation."""

    def withstands(self, rounding: Rounding, shared: "SharedPass") -> bool:
        """Whether to keep what it got in training's precision. The first rank asks, at the end."""
        return all(map(rounding.spares, self.sites)) if self.sites else rounding.spares_loss

    def state(self) -> Any:
        """Returns what this rank sends to the first."""
        return self.parts

    def merge(self, state: Any) -> None:
        """Takes in another rank's ``state``."""
        self.parts |= state

    def in_order(self) -> list[Any]:
        """Returns the parts, in the order of their micro-batches."""
        return [self.parts[key] for key in sorted(self.parts)]


@dataclass(eq=False)
class LayerCollector(Collector):
    """A collector that reads one layer."""

    site: Site

    @property
    def sites(self) -> Sequence[Site]:
        return (self.site,)


C = TypeVar("C", bound=Collector)


class SharedPass:
    """Runs a group through the model once, for all the collectors that measures ``request``.

    Equal requests share a collector. One that fails takes none of the others with it.

    Attributes:
        gave_way: Whether this rank, or on the first rank any, dropped the pass for a signal.
    """

    def __init__(self, model: BoundModel, group: Group, step: int) -> None:
        self.model, self.group, self.step = model, group, step
        self.gave_way = False
        self._on_activity: Callable[[str], Any] = id
        self._collectors: dict[tuple[Callable[..., Collector], tuple[Any, ...]], Collector] = {}
        self._errors: dict[Collector, Exception] = {}

    def request(self, kind: Callable[..., Collector], *arguments: Hashable) -> None:
        """Asks for a collector with these arguments. Equal requests share one."""
        if (kind, arguments) not in self._collectors:
            self._collectors[kind, arguments] = kind(self.model, self.group, *arguments)

    def result(self, kind: Callable[..., C], *arguments: Hashable) -> C:
        """Returns the finished collector. If it failed, its error is raised here."""
        collector = self._collectors[kind, arguments]
        if collector in self._errors:
            raise self._errors[collector]
        return cast(C, collector)

    def results(self, kind: type[C]) -> list[C]:
        """Returns all collectors of this class that didn't fail, for work that they can share."""
        found = (each for each in self._collectors.values() if each not in self._errors)
        return [each for each in found if isinstance(each, kind)]

    def run(self, ranks: Ranks, on_activity: Callable[[str], Any] = id) -> None:
        """Runs the pass in training's precision, and again in float32 where that didn't suit."""
        self._on_activity, left = on_activity, dict(self._collectors)
        rough = {request: each for request, each in left.items() if each.may_round}
        if rough and is_worth_rounding(self.model, self.group.name):
            are_kept = self._run_roughly(list(rough.values()), ranks)
            for (kind, arguments), is_kept in zip(rough, are_kept, strict=True):
                del left[kind, arguments]
                if not is_kept:
                    left[kind, arguments] = kind(self.model, self.group, *arguments)
            self._collectors |= left
        if left and not self.gave_way:
            self._run(list(left.values()), ranks)

    def close(self) -> None:
        """Frees its tensors now. An error's traceback would keep them until a collection."""
        self._errors.clear()
        self._collectors.clear()

    def _run_roughly(self, collectors: list[Collector], ranks: Ranks) -> list[bool]:
        """Runs in training's precision, and returns which collectors rounding has spared."""
        sites = list(dict.fromkeys(site for each in collectors for site in each.sites))
        watch = RoundingWatch(self.model, sites, not all(each.sites for each in collectors))
        self._run(collectors, ranks, watch)
        are_finite, are_kept = ranks.gather(watch.is_finite()), [False] * len(collectors)
        if ranks.is_first and all(are_finite) and not self.gave_way:
            with suppress(Exception):  # the pass in float32 will say what is wrong
                rounding = watch.rounding()
                are_kept = [
                    bool(self._attempt(each, each.withstands, rounding, self))
                    for each in collectors
                ]
        are_kept, self.gave_way = ranks.from_first((are_kept, self.gave_way))
        return are_kept

    def _run(
        self, collectors: list[Collector], ranks: Ranks, watch: RoundingWatch | None = None
    ) -> None:
        shared = [each for each in collectors if self._is_shared(each)]
        try:
            self._collect(shared, ranks, watch)
            self._collect([each for each in collectors if each not in shared], Ranks(), watch)
        except GaveWay:
            self.gave_way = True
        if ranks.size > 1:
            self._merge(shared, ranks)

    def _is_shared(self, collector: Collector) -> bool:
        """Whether the ranks split a collector's work. If not, each does all of it."""
        if self.model.sharded and not self.model.why_lockstep:
            return collector.needs_forward and collector.can_merge
        return not self.model.lockstep

    def _collect(
        self, collectors: list[Collector], ranks: Ranks, watch: RoundingWatch | None
    ) -> None:
        if watching := [collector for collector in collectors if collector.needs_forward]:
            try:
                self._forward(watching, ranks, watch)
            except Exception as error:
                self._errors = dict.fromkeys(watching, without_locals(error)) | self._errors
        for collector in collectors:
            self._attempt(collector, collector.finish, ranks)

    def _forward(
        self, collectors: list[Collector], ranks: Ranks, watch: RoundingWatch | None
    ) -> None:
        readers = defaultdict(list)
        for collector in collectors:
            for site in collector.sites:
                readers[site].append(collector)

        def read(activation: Activation) -> None:
            if watch:
                watch.read(activation)
            for collector in readers[activation.site]:
                self._attempt(collector, collector.read, activation)

        with self.model.isolated(keeps_tf32=bool(watch)):
            for batch in self.model.micro_batches(self.group.name, ranks.rank, ranks.size):
                self._on_activity(f"pass {batch.index + 1} of {self.group.name}")
                with watch.autocast() if watch else nullcontext():
                    with ExitStack() as stack:
                        for collector in collectors:
                            stack.enter_context(collector.watching(batch))
                        output = self.model.run(batch, readers, read)
                    for collector in collectors:
                        self._attempt(collector, collector.score, batch, output)
                    if watch:
                        watch.score(batch, output)
                del output  # or two micro-batches' logits would be alive at once
            if watch:
                watch.repeat_first()

    def _attempt(self, collector: Collector, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return None if collector in self._errors else action(*arguments)
        except Exception as error:
            self._errors[collector] = without_locals(error)
            return None

    def _merge(self, collectors: list[Collector], ranks: Ranks) -> None:
        parts, sends = {}, not (ranks.is_first or self.gave_way)
        for index, collector in enumerate(collectors if sends else ()):
            state = self._attempt(collector, collector.state)
            error = self._errors.get(collector)
            parts[index] = (state, error and describe_error(error))
        others = ranks.gather((parts, self.gave_way))[1:]
        self.gave_way |= any(gave_way for _, gave_way in others)
        for rank, (found, _) in enumerate(() if self.gave_way else others, start=1):
            for index, collector in enumerate(collectors):
                state, failure = found.get(index, (None, "it did not collect this"))
                if failure:
                    self._errors.setdefault(collector, OtherRankError(f"rank {rank}: {failure}"))
                self._attempt(collector, collector.merge, state)
