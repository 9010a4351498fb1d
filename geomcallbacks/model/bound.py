"""A model bound to its held-out examples: the one object that measures look at."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from .activations.layers import LayerIndex
from .activations.padding import PaddingWatch, own_masks
from .activations.pooling import Activation, Pool
from .activations.tracing import OUTPUT, Site, Trace, hooked, packed_in
from .data.batches import first_tensor, plain
from .data.drawn import fingerprint, halved, largest_batch
from .data.held_out import HeldOut
from .host import Examples, Host
from .inspection.dry_run import DryRun
from .isolation.contexts import without_autocast
from .isolation.randomness import private_randomness
from .names import device_of
from .objective import Group, MicroBatch
from .parallel.engines import unsupported
from .parallel.ranks import Ranks
from .runner import Needs, Runner
from .task import IGNORE

_COMMUNICATES = "it talks to other processes as it runs"


class BoundModel(Runner):
    """Runs a model on held-out examples, in isolation from training.

    It makes a dry run on each group, so that whatever can't work fails before training.

    Attributes:
        layers: The places where activations can be read.
        why_lockstep: Why the ranks can't work on different examples, if they can't.
        was_halved: Whether its micro-batches are smaller than asked for, to fit in memory.
    """

    was_halved = False

    def __init__(self, host: Host, spec: HeldOut, drawn: Examples, needs: Needs) -> None:
        super().__init__(host, spec, drawn, needs)
        self.groups: dict[str, Group] = {}
        self._padding = PaddingWatch(self.module)
        self._pools: dict[str, Pool] = {}
        self._lined_up: set[str] = set()
        self._fingerprints: dict[str, float] = {}
        with self.listed():
            self._inspect()
        self.why_lockstep = needs.engine or (_COMMUNICATES if self.talks else None)

    def _inspect(self) -> None:
        sites: dict[str, Site] = {}
        found, runs = None, []
        for name in self.drawn:
            try:
                runs.append(found := DryRun(self, self._padding, name, found))
            finally:
                # A trial that failed for that reason would pass for a fact about the model.
                if self.ran_out_of_memory and halved(self.drawn) is not self.drawn:
                    raise MemoryError
            self.groups[name] = found.group
            for site in found.trace.sites.values():
                sites.setdefault(site.name, site)
                self._pools.setdefault(site.name, found.pool(site))
                if found.lines_up(site):
                    self._lined_up.add(site.name)
        split = _split_sites(runs[0].trace, self.host.ranks) if self.talks else ()
        self.layers = LayerIndex(self.module, sites, runs[0].endpoint, self.spec.model, split)

    @contextmanager
    def outside_training(self) -> Iterator[None]:
        """Keeps a measure's own code from the loop's random numbers, autocast and engine."""
        device = device_of(self.root)
        with (
            private_randomness(self.spec.seed, devices=[device]),
            without_autocast([torch.device("cpu"), device]),
            self.listed(),
        ):
            yield

    def micro_batches(self, group: str, start: int = 0, stride: int = 1) -> Iterator[MicroBatch]:
        """Yields fresh copies of a group's micro-batches. Call when isolated."""
        known = self.groups[group].targets
        for batch in self.batches(group, self.groups[group].objective, start, stride):
            if known is not None and batch.targets is not None and not known.is_floating_point():
                own = known[batch.first : batch.first + batch.examples, : batch.targets.shape[1]]
                batch = dataclasses.replace(batch, scored=own != IGNORE)
            yield batch

    def run(
        self, batch: MicroBatch, sites: Iterable[Site], read: Callable[[Activation], None]
    ) -> Any:
        """Runs the model, and passes each site's activation to ``read`` as it appears."""
        sites, calls = list(sites), Counter[Site]()
        with self._padding.masks(batch.data) as masks, ExitStack() as stack:

            def report(site: Site, value: Any) -> None:
                calls[site] += 1
                is_read = site.read is None or calls[site] - 1 in site.read
                if is_read and (tensor := first_tensor(value)) is not None:
                    own = own_masks(site, masks)
                    read(Activation(site, plain(tensor).detach(), batch, own, packed_in(value)))

            for site in sites:
                if site.module is not None:
                    stack.enter_context(hooked(site.module, site.is_input, partial(report, site)))
            output = batch.forward()
            for site in sites:
                if site.module is None:
                    report(site, batch.objective.forward.main(output))
        return output

    def pool(self, site: Site) -> Pool:
        return self._pools[site.name] if self.spec.pool == "auto" else self.spec.pool

    def doubt_about(self, site: Site) -> str | None:
        """Returns why a site's rows may not be what its pooling promises."""
        if callable(pool := self.pool(site)):
            return None
        return site.doubt or site.why_not_pooled(pool)

    def lines_up_with_labels(self, site: Site) -> bool:
        """Returns whether the site has a row for each label, pooled if there is one an example."""
        return site.name in self._lined_up

    def fingerprint(self, group: str) -> float:
        """Returns a number that identifies a group's examples."""
        if group not in self._fingerprints:
            self._fingerprints[group] = fingerprint(self.drawn[group])
        return self._fingerprints[group]

    def describe(self) -> dict[str, str]:
        """Returns what was given or inferred about data, forward, targets and loss."""
        groups = list(self.groups.values())
        sizes = [f"{group.name} ({group.examples})" for group in groups]
        more = f" and {len(sizes) - 6} more groups" if len(sizes) > 6 else ""
        facts = {"examples": ", ".join(sizes[:6]) + more}
        if self.was_halved:
            facts["batch size"] = f"{largest_batch(self.drawn)}, since more ran out of memory"
        return facts | groups[0].describe()


def _split_sites(trace: Trace, ranks: Ranks) -> set[str]:
    """Returns the sites of which each rank has only a part: they differ on the same examples."""
    first = ranks.from_first(trace.sums)
    own = {name: sums.cpu() for name, sums in trace.sums.items()}
    differing = [
        name
        for name, sums in own.items()
        if name in first
        and (sums.shape != first[name].shape or not sums.allclose(first[name].cpu(), 1e-4, 0, True))
    ]
    if OUTPUT in (split := set().union(*ranks.all_gather(differing))):
        raise unsupported("parallelism that leaves each rank a part of the output")
    return split
