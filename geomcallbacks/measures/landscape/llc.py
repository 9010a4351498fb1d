"""How degenerate the loss is around the weights: the local learning coefficient."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from geomcallbacks.checks import is_within, require
from geomcallbacks.console import progress
from geomcallbacks.engine.adapter import ANALYSIS, StepInfo
from geomcallbacks.engine.engine import Engine
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import SharedPass
from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.functional import Estimate, NoteKind
from geomcallbacks.functional.landscape import calibration
from geomcallbacks.functional.landscape.langevin import Langevin, SamplerName, Sampling
from geomcallbacks.functional.landscape.learning_coefficient import (
    burn_in_for,
    check_settings,
    momentum_for,
    prepared,
    summarise,
)
from geomcallbacks.functional.landscape.running import Earlier, calibrated_chains, run_chains
from geomcallbacks.functional.landscape.vectors import Space
from geomcallbacks.model import Group, Host, Ranks
from geomcallbacks.model.derivatives.chain_losses import ChainLosses
from geomcallbacks.model.derivatives.landscape import landscape_of
from geomcallbacks.model.names import device_of
from geomcallbacks.model.parallel.communicator import Communicator
from geomcallbacks.model.parallel.ranks import is_first_rank

from .base import JointReadings, LandscapeMeasure, space_of, with_caveats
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
        draws: The steps of each chain that are averaged. ``"auto"`` goes on until the estimate has
            settled, or up to a bound.
        burn_in: The steps before those. Defaults to half as many.
        sampler: ``"rmsprop"`` scales each weight's step by its root mean square gradient.
        momentum: Between 0 and 1. It speeds up mixing, but amplifies minibatch noise. Defaults to
            0.8, or to 0 if ``step_size`` or ``draws`` is given.
        parameters: Names, globs or module types. Defaults to the trainable ones.
        seed: Fixes the chains' noise and batch order. Defaults to the ``HeldOut``'s.
    """

    nbeta: float | Literal["auto"] = "auto"
    localization: float | Literal["auto"] = "auto"
    step_size: float | Literal["auto"] = "auto"
    chains: int = 4
    draws: int | Literal["auto"] = "auto"
    burn_in: int | None = None
    sampler: SamplerName = "sgld"
    momentum: float | None = None
    seed: int | None = None

    incidental = ("chains", "seed")

    def check_settings(self) -> None:
        density = self.nbeta, self.localization, self.step_size
        lengths = self.chains, self.draws, self.burn_in
        check_settings(*density, *lengths, self.sampler, self.momentum, self.seed)
        assert self.held_out
        self.burn_in = burn_in_for(self.draws) if self.burn_in is None else self.burn_in
        if self.momentum is None:
            self.momentum = momentum_for(self.step_size, self.draws)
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
        steps = f"of {self.burn_in} + {self.draws} steps"
        length = "until they settle" if self.draws == "auto" else steps
        return f"{super().prepare()}; {self.chains} chains {length}"

    def metric_names(self, group: Group) -> list[str]:
        return ["llc", "llc_stderr", "llc_r_hat", "llc_step_size", "llc_localization", "llc_nbeta"]

    def depends_on_batching(self, metric: str, group: Group) -> bool:
        return True

    def collect(self, shared: SharedPass) -> None:
        shared.request(JointReadings, self._measure)

    def compute(self, shared: SharedPass) -> Readings:
        yield from shared.result(JointReadings, self._measure).readings

    @contextmanager
    def sampler_of(self, group: Group, localization: float | None = None) -> Iterator[Langevin]:
        """Yields a sampler inside isolation. What is ``"auto"`` is as held, or else chosen now."""
        nbeta = calibration.default_nbeta(group.examples) if self.nbeta == "auto" else self.nbeta
        if localization is None:
            held = self._held("localization", group)
            localization = held if self.localization == "auto" else self.localization
        with (
            progress(f"LLC of {group.name}", "step", shown=is_first_rank()) as tick,
            landscape_of(self.model, group.name, self.weight_names) as landscape,
        ):
            losses, center, space = ChainLosses(landscape), landscape.center, space_of(landscape)
            if localization is None:
                localization = calibration.default_localization(center, space)
            walk = self.chains, self.draws, self.burn_in, self.sampler, self.momentum or 0
            sampling = Sampling(nbeta, localization, *walk, self.seed or 0)
            with losses.batching():
                yield prepared(Langevin(losses, center, sampling, tick, space))

    def earlier(self, group: Group) -> Earlier:
        last = self.history.last_comparable(self.key("llc", group.name))
        return Earlier(self._held("step_size", group), last and last[1])

    def _measure(self, group: Group, ranks: Ranks) -> Readings:
        comm = Communicator.among(ranks, device_of(self.model.root))
        with comm.together(), self.sampler_of(group) as sampler:
            team, sampling = Space(comm.sum, comm.rank, comm.size), sampler.sampling
            if self.step_size == "auto":
                found = summarise(calibrated_chains(sampler, self.earlier(group), team))
            else:
                found = summarise(run_chains(sampler, self.step_size, team))
        settings = {
            "step_size": found.step_size,
            "localization": sampling.localization,
            "nbeta": sampling.nbeta,
        }
        changes = {name: self._change(name, group, now) for name, now in settings.items()}
        yield "llc", with_caveats(found.value, group, *changes.values())
        yield "llc_stderr", found.stderr
        yield "llc_r_hat", found.r_hat
        for name, value in settings.items():
            yield f"llc_{name}", Estimate(value, changes[name])
        yield "llc_traces", _thinned(found.traces)

    def _held(self, setting: str, group: Group) -> float | None:
        last = self.history.last_comparable(self.key(f"llc_{setting}", group.name))
        return last and last[1]

    def _change(self, setting: str, group: Group, now: float) -> str | None:
        _, before = self.history.last(self.key(f"llc_{setting}", group.name)) or (None, None)
        if before is None or abs(before - now) <= 1e-5 * now:
            return None
        return _CHANGED(setting=setting, before=before, now=now)


def _sweep(
    llc: LLC,
    group: Group,
    step_sizes: Sequence[float] | None,
    localizations: Sequence[float] | None,
) -> Sweep:
    with llc.sampler_of(group) as sampler:
        own = sampler.sampling
        if step_sizes is None:
            if (middle := llc.step_size) == "auto":
                middle = calibrated_chains(sampler, llc.earlier(group)).step_size
            step_sizes = [float(f"{middle * factor:.3g}") for factor in _STEP_FACTORS]
    if localizations is None:
        localizations = [own.localization * factor for factor in _LOCALIZATION_FACTORS]
    steps, pulls = (sorted(set(map(float, values))) for values in (step_sizes, localizations))
    estimates = {}
    for localization in pulls:
        with llc.sampler_of(group, localization) as sampler:
            for step_size in steps:
                estimates[step_size, localization] = summarise(run_chains(sampler, step_size))
    return Sweep(steps, pulls, estimates, own.nbeta)


def _check_grid(name: str, values: object, least: float) -> None:
    listed = list(values) if hasattr(values, "__iter__") else []
    holds = values is None or (bool(listed) and all(is_within(each, least) for each in listed))
    require(name, values, holds, "a list of positive numbers")


def _thinned(traces: Tensor) -> dict[str, list[float]]:
    steps = traces.shape[1]
    kept = torch.linspace(0, steps - 1, min(steps, _CURVE_POINTS)).round().long()
    chains = {f"chain_{number}": trace[kept].tolist() for number, trace in enumerate(traces)}
    return {"draw": kept.tolist(), **chains}
