"""How degenerate the loss is around the weights: the local learning coefficient."""

import copy
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.functional import Estimate
from geomcallbacks.functional.landscape.calibration import default_localization, default_nbeta
from geomcallbacks.functional.landscape.langevin import SamplerName, Sampling
from geomcallbacks.functional.landscape.learning_coefficient import check_settings
from geomcallbacks.model.activations.layers import Layers
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.monitor.measuring import Reading

from ..base import Options
from ..shared_pass import SharedPass
from .base import LandscapeCallback, checking_settings, with_caveats
from .llc_chains import Plan, SampledChains
from .llc_sweep import Sweep, check_grid, run_sweep, standalone_subject

_METRICS = ("llc", "llc_stderr", "llc_r_hat", "llc_step_size", "llc_localization", "llc_nbeta")
_CURVE_POINTS = 100


class LLC(LandscapeCallback):
    """``nβ (E[L(w)] - L(w*))``, from SGLD chains that start at the weights ``w*``.

    LLCs are comparable only at equal settings, so whatever is ``"auto"`` is chosen at the first
    measurement, recorded, and held. To sample on training data, pass ``HeldOut(train_set)``.

    Args:
        nbeta: The inverse temperature nβ. ``"auto"`` is ``n / ln n`` for a group of n examples.
        localization: The pull γ towards ``w*``. ``"auto"`` is one over the mean squared weight.
        step_size: ε. ``"auto"`` calibrates it, and lowers it later only if chains turn unstable.
        chains: Independent chains. They run as one batch where they can, and are split over ranks.
        draws: The steps of each chain that are averaged.
        burn_in: The steps before those. Defaults to half as many.
        sampler: ``"rmsprop"`` scales each weight's step by its root mean square gradient.
        momentum: Between 0 and 1. It speeds up mixing, but amplifies minibatch noise.
        parameters: Names, globs or module types. Defaults to the trainable ones.
        seed: Fixes the chains' noise and batch order. Defaults to the ``HeldOut``'s.
    """

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        nbeta: float | Literal["auto"] = "auto",
        localization: float | Literal["auto"] = "auto",
        step_size: float | Literal["auto"] = "auto",
        chains: int = 4,
        draws: int = 200,
        burn_in: int | None = None,
        sampler: SamplerName = "sgld",
        momentum: float = 0.0,
        parameters: Layers | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, parameters, **options)
        with checking_settings(self):
            check_settings(
                nbeta, localization, step_size, chains, draws, burn_in, sampler, momentum, seed
            )
        self.nbeta, self.localization, self.step_size = nbeta, localization, step_size
        self.chains, self.draws = chains, draws
        self.burn_in = draws // 2 if burn_in is None else burn_in
        self.sampler: SamplerName = sampler
        self.momentum = momentum
        self.seed = self.held_out.seed if seed is None else seed

    def prepare(self, subject: Subject) -> str:
        steps = f"{self.chains} chains of {self.burn_in} + {self.draws} steps"
        return f"{super().prepare(subject)}; {steps}"

    def keys(self, group: str) -> list[str]:
        return [f"{metric}/{group}" for metric in _METRICS]

    def request(self, shared: SharedPass) -> None:
        self._plan = self._make_plan(shared.subject, shared.group)
        shared.request(SampledChains, self._plan)

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        group, sampling = shared.group, self._plan.sampling
        found = shared.result(SampledChains, self._plan).estimate()
        settings = {
            "step_size": found.step_size,
            "localization": sampling.localization,
            "nbeta": sampling.nbeta,
        }
        changes = {name: self._change(name, group, now) for name, now in settings.items()}
        yield f"llc/{group.name}", with_caveats(found.value, group, *changes.values())
        yield f"llc_stderr/{group.name}", found.stderr
        yield f"llc_r_hat/{group.name}", found.r_hat
        for name, value in settings.items():
            yield f"llc_{name}/{group.name}", Estimate(value, changes[name])
        yield f"llc_traces/{group.name}", _thinned(found.traces)

    def sweep(
        self,
        step_sizes: Sequence[float] | None = None,
        localizations: Sequence[float] | None = None,
        *,
        model: nn.Module | None = None,
        group: str | None = None,
    ) -> Sweep:
        """Estimate the LLC on a grid of ε × γ, with this callback's other settings.

        Args:
            step_sizes: Default to a range around the calibrated one.
            localizations: Default to a tenth of this callback's, its own, and ten times that.
            model: Any module, such as a checkpoint's. Defaults to the one that was trained.
            group: Defaults to the first.
        """
        with checking_settings(self):
            check_grid(step_sizes, localizations)
        if model is None and self._subject is None:
            raise SetupError("This LLC has seen no model. Call sweep after fit, or pass model=.")
        bound = self
        if model is not None:
            bound = copy.copy(self)  # which has a history of its own
            bound.bind(standalone_subject(model, self.held_out))
        name = bound.groups[0] if group is None else group
        if name not in bound.groups:
            raise SetupError(f"There is no group {name!r}. {near_matches(name, bound.groups)}")
        subject, chosen = bound.subject, bound.subject.groups[name]
        return run_sweep(
            subject, chosen, bound._make_plan(subject, chosen), step_sizes, localizations
        )

    def _make_plan(self, subject: Subject, group: Group) -> Plan:
        nbeta = default_nbeta(group.examples) if self.nbeta == "auto" else self.nbeta
        if self.localization != "auto":
            localization = self.localization
        elif (held := self._held("localization", group)) is not None:
            localization = held
        else:
            weights = [subject.model.get_parameter(name) for name in self._names]
            localization = default_localization(weights)
        sampling = Sampling(
            nbeta,
            localization,
            self.chains,
            self.draws,
            self.burn_in,
            self.sampler,
            self.momentum,
            self.seed,
        )
        if self.step_size == "auto":
            return Plan(self._names, sampling, self._held("step_size", group), adapts=True)
        return Plan(self._names, sampling, self.step_size, adapts=False)

    def _held(self, setting: str, group: Group) -> float | None:
        last = self.history.last(self.prefixed(f"llc_{setting}/{group.name}"))
        return last and last[1]

    def _change(self, setting: str, group: Group, now: float) -> str | None:
        before = self._held(setting, group)
        if before is None or abs(before - now) <= 1e-5 * now:
            return None
        return f"{setting} changed from {before:g} to {now:g}, so earlier values may not compare"


def _thinned(traces: Tensor) -> dict[str, list[float]]:
    steps = traces.shape[1]
    kept = torch.linspace(0, steps - 1, min(steps, _CURVE_POINTS)).round().long()
    chains = {f"chain_{number}": trace[kept].tolist() for number, trace in enumerate(traces)}
    return {"draw": kept.tolist(), **chains}
