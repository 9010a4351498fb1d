"""How degenerate the loss is around the weights: the local learning coefficient."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from geomcallbacks.checks import is_within, require
from geomcallbacks.console import progress
from geomcallbacks.engine.adapter import ANALYSIS, StepInfo
from geomcallbacks.engine.engine import Engine
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import Collector, SharedPass
from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.functional import Estimate, LearningCoefficient, NoteKind
from geomcallbacks.functional.landscape import calibration
from geomcallbacks.functional.landscape.langevin import Langevin, SamplerName, Sampling
from geomcallbacks.functional.landscape.learning_coefficient import (
    Chains,
    check_settings,
    prepared,
    run_chains,
    stabilised,
    summarise,
)
from geomcallbacks.model import Group, Host, Ranks
from geomcallbacks.model.derivatives.chain_losses import ChainLosses
from geomcallbacks.model.derivatives.landscape import landscape_of
from geomcallbacks.model.parallel.ranks import is_first_rank

from .base import LandscapeMeasure, space_of, with_caveats
from .llc_sweep import Sweep

_CURVE_POINTS = 100
_STEP_FACTORS = (0.1, 0.3, 1, 3)
_LOCALIZATION_FACTORS = (0.1, 1, 10)
_CHANGED = NoteKind(
    "llc_setting_changed",
    "{setting} changed from {before:g} to {now:g}, so earlier values may not compare",
    "Compare only the values from that step on.",
)


@dataclass(eq=False, kw_only=True)
class LLC(LandscapeMeasure):
    """Estimates the local learning coefficient: how degenerate the loss is around the weights.

    It is ``nβ (E[L(w)] - L(w*))``, from SGLD chains that start at the weights ``w*``.
    LLCs are comparable only at equal settings, so whatever is ``"auto"`` is chosen at the first
    measurement, recorded, and held. To sample on training data, pass ``HeldOut(train_set)``.

    Args:
        nbeta: The inverse temperature nβ. ``"auto"`` is ``n / ln n`` for a group of n examples.
        localization: The pull γ towards ``w*``. ``"auto"`` is one over the mean squared weight.
        step_size: ε. ``"auto"`` calibrates it to the curvature and the minibatches' noise, and
            lowers it later only if chains turn unstable or much noisier.
        chains: Independent chains. They run as one batch where they can, and are split over ranks.
        draws: The steps of each chain that are averaged.
        burn_in: The steps before those. Defaults to half as many.
        sampler: ``"rmsprop"`` scales each weight's step by its root mean square gradient.
        momentum: Between 0 and 1. It speeds up mixing, but amplifies minibatch noise.
        parameters: Names, globs or module types. Defaults to the trainable ones.
        seed: Fixes the chains' noise and batch order. Defaults to the ``HeldOut``'s.
    """

    nbeta: float | Literal["auto"] = "auto"
    localization: float | Literal["auto"] = "auto"
    step_size: float | Literal["auto"] = "auto"
    chains: int = 4
    draws: int = 200
    burn_in: int | None = None
    sampler: SamplerName = "sgld"
    momentum: float = 0.0
    seed: int | None = None

    incidental = ("chains", "seed")

    def check_settings(self) -> None:
        density = self.nbeta, self.localization, self.step_size
        lengths = self.chains, self.draws, self.burn_in
        check_settings(*density, *lengths, self.sampler, self.momentum, self.seed)
        assert self.held_out
        self.burn_in = self.draws // 2 if self.burn_in is None else self.burn_in
        self.seed = self.held_out.seed if self.seed is None else self.seed

    def sweep(
        self,
        step_sizes: Sequence[float] | None = None,
        localizations: Sequence[float] | None = None,
        *,
        model: nn.Module | None = None,
        group: str | None = None,
    ) -> Sweep:
        """Estimates the LLC on a grid of ε × γ, with this measure's other settings.

        Args:
            step_sizes: Default to a range around the calibrated one.
            localizations: Default to a tenth of this measure's, its own, and ten times that.
            model: Any module, such as a checkpoint's. Defaults to the one that was trained.
            group: Defaults to the first.
        """
        _check_grid("step_sizes", step_sizes, least=1e-300)
        _check_grid("localizations", localizations, least=0)
        measure = self if model is None else copy.copy(self)
        if model is not None:
            Engine(Host(model), [measure], ANALYSIS).open(StepInfo(0))
        if (llc := measure.bound) is None:
            raise SetupError("This LLC has seen no model. Call sweep after fit, or pass model=.")
        if group is not None and group not in llc.groups:
            raise SetupError(f"There is no group {group!r}. {near_matches(group, llc.groups)}")
        return _sweep(llc, llc.groups[group or next(iter(llc.groups))], step_sizes, localizations)

    def prepare(self) -> str:
        return f"{super().prepare()}; {self.chains} chains of {self.burn_in} + {self.draws} steps"

    def metric_names(self, group: Group) -> list[str]:
        return ["llc", "llc_stderr", "llc_r_hat", "llc_step_size", "llc_localization", "llc_nbeta"]

    def depends_on_batching(self, metric: str, group: Group) -> bool:
        return True

    def collect(self, shared: SharedPass) -> None:
        shared.request(SampledChains, self)

    def compute(self, shared: SharedPass) -> Readings:
        group, chains = shared.group, shared.result(SampledChains, self)
        found = chains.estimate()
        settings = {
            "step_size": found.step_size,
            "localization": chains.sampling.localization,
            "nbeta": chains.sampling.nbeta,
        }
        changes = {name: self._change(name, group, now) for name, now in settings.items()}
        yield "llc", with_caveats(found.value, group, *changes.values())
        yield "llc_stderr", found.stderr
        yield "llc_r_hat", found.r_hat
        for name, value in settings.items():
            yield f"llc_{name}", Estimate(value, changes[name])
        yield "llc_traces", _thinned(found.traces)

    def sampling_of(self, group: Group) -> Sampling:
        """Returns the settings. Those that are ``"auto"`` are as held, or else chosen now."""
        nbeta = calibration.default_nbeta(group.examples) if self.nbeta == "auto" else self.nbeta
        pull = (
            self._held("localization", group) if self.localization == "auto" else self.localization
        )
        if pull is None:
            with landscape_of(self.model, group.name, self.weight_names) as landscape:
                pull = calibration.default_localization(landscape.center, space_of(landscape))
        lengths = self.chains, self.draws, self.burn_in or 0
        return Sampling(nbeta, pull, *lengths, self.sampler, self.momentum, self.seed or 0)

    @contextmanager
    def sampler_of(
        self, group: Group, sampling: Sampling, chains: int
    ) -> Iterator[tuple[Langevin, int]]:
        """Yields a sampler inside isolation, and how many chains to run on it at once."""
        steps = chains * (sampling.burn_in + sampling.draws)
        with (
            progress(f"LLC of {group.name}", "step", steps, is_first_rank()) as tick,
            landscape_of(self.model, group.name, self.weight_names) as landscape,
        ):
            losses, space = ChainLosses(landscape), space_of(landscape)
            with losses.batching():
                center, in_turn = landscape.center, losses.width == 1
                sampler = Langevin(losses, center, losses.batches, sampling, tick, space, in_turn)
                yield prepared(sampler), losses.width

    def step_size_for(self, sampler: Langevin, group: Group) -> float:
        """Returns the step size that was given, or else one that is stable at these weights."""
        if self.step_size == "auto":
            return calibration.settle_step_size(sampler, self._held("step_size", group))
        return self.step_size

    def earlier_value(self, group: Group) -> float | None:
        """Returns the group's last LLC, if it compares with the next."""
        last = self.history.last_comparable(self.key("llc", group.name))
        return last and last[1]

    def _held(self, setting: str, group: Group) -> float | None:
        last = self.history.last_comparable(self.key(f"llc_{setting}", group.name))
        return last and last[1]

    def _change(self, setting: str, group: Group, now: float) -> str | None:
        _, before = self.history.last(self.key(f"llc_{setting}", group.name)) or (None, None)
        if before is None or abs(before - now) <= 1e-5 * now:
            return None
        return _CHANGED(setting=setting, before=before, now=now)


@dataclass(eq=False)
class SampledChains(Collector):
    """Runs each rank's share of the chains, with the step size that all ranks arrive at."""

    llc: LLC

    needs_forward = False

    def finish(self, ranks: Ranks) -> None:
        llc, group = self.llc, self.group
        self.sampling = llc.sampling_of(group)
        self._earlier, self._is_settled = llc.earlier_value(group), llc.step_size != "auto"
        if numbers := range(ranks.rank, llc.chains, ranks.size):
            with llc.sampler_of(group, self.sampling, len(numbers)) as (sampler, width):
                chains = run_chains(sampler, numbers, llc.step_size_for(sampler, group), width)
                if ranks.size == 1 and not self._is_settled:
                    chains = stabilised(sampler, chains, width, self._earlier)
                    self._is_settled = True
                self.parts[ranks.rank] = chains

    def estimate(self) -> LearningCoefficient:
        """Runs here whatever has to be run again, since the ranks no longer talk."""
        llc, adapts = self.llc, not self._is_settled
        chains: Chains = self.parts[0]
        # Rounding on another device can tip a rank's calibration to a neighbouring step size.
        for others in self.parts.values():
            chains.excess.update(others.excess if others.step_size == chains.step_size else {})
        missing = [number for number in range(llc.chains) if number not in chains.excess]
        if missing or (adapts and chains.better_step_size(self.sampling, self._earlier)):
            with llc.sampler_of(self.group, self.sampling, llc.chains) as (sampler, width):
                added = run_chains(sampler, missing, chains.step_size, width)
                chains = replace(chains, excess=chains.excess | added.excess)
                chains = stabilised(sampler, chains, width, self._earlier) if adapts else chains
        return summarise(chains, self.sampling)


def _sweep(
    llc: LLC,
    group: Group,
    step_sizes: Sequence[float] | None,
    localizations: Sequence[float] | None,
) -> Sweep:
    own = llc.sampling_of(group)
    if localizations is None:
        localizations = [own.localization * factor for factor in _LOCALIZATION_FACTORS]
    if step_sizes is None:
        with llc.sampler_of(group, own, 0) as (sampler, _):
            middle = llc.step_size_for(sampler, group)
        step_sizes = [float(f"{middle * factor:.3g}") for factor in _STEP_FACTORS]
    steps, pulls = (sorted(set(map(float, values))) for values in (step_sizes, localizations))
    estimates = {}
    for localization in pulls:
        sampling = replace(own, localization=localization)
        with llc.sampler_of(group, sampling, llc.chains * len(steps)) as (sampler, width):
            for step_size in steps:
                found = run_chains(sampler, range(llc.chains), step_size, width)
                estimates[step_size, localization] = summarise(found, sampling)
    return Sweep(steps, pulls, estimates, own.nbeta, own.burn_in)


def _check_grid(name: str, values: object, least: float) -> None:
    listed = list(values) if hasattr(values, "__iter__") else []
    holds = values is None or (bool(listed) and all(is_within(each, least) for each in listed))
    require(name, values, holds, "a list of positive numbers")


def _thinned(traces: Tensor) -> dict[str, list[float]]:
    steps = traces.shape[1]
    kept = torch.linspace(0, steps - 1, min(steps, _CURVE_POINTS)).round().long()
    chains = {f"chain_{number}": trace[kept].tolist() for number, trace in enumerate(traces)}
    return {"draw": kept.tolist(), **chains}
