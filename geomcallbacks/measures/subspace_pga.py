"""Whether each layer's distances are organised for prediction."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.functional import Estimate
from geomcallbacks.functional.anisotropy import condition_number, isotropy
from geomcallbacks.functional.pga import readout_agreement, subspace_pga
from geomcallbacks.functional.readout import Dimensions, Readout, choose_k, random_subspaces
from geomcallbacks.model.activations.layers import Layers
from geomcallbacks.model.activations.tracing import INPUT_SUFFIX, Site
from geomcallbacks.model.bound import Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.unembedding import count_features, find_unembedding
from geomcallbacks.monitor.measuring import Reading

from .base import MeasuringCallback, Options, describe_sites
from .collectors import LayerSpectrum
from .pga_rows import ReadoutSubspace, RowSample
from .shared_pass import SharedPass

_METRICS = (
    "pga_layers",
    "pga_readout",
    "pga_null",
    "pga_null_std",
    "pga_top_in_readout",
    "pga_detour",
    "isotropy",
    "condition_number",
)
_AGREEMENTS = ("inside", "outside", "random")


class SubspacePGA(MeasuringCallback):
    """For each layer, how much better the readout subspace keeps its distances than random ones.

    Beside that z-score stand the correlations that it is made from, the first principal
    component's share inside the readout, a flag for a detour (z below -2), and the layer's
    isotropy and condition number. The random subspaces are the same for all layers and steps.

    Args:
        layers: Names, globs or module types. Defaults to the blocks as wide as the head's input.
        k: The size of the subspaces. ``"auto"`` is 100, or less if the model is too small for it.
        remove_components: How many top principal components are taken out of the states.
        unembedding: The name of the head, or of a ``(vocabulary, width)`` parameter. Defaults to
            the model's ``get_output_embeddings()``, else its last Linear.
        subspaces: How many random subspaces make the null.
        max_rows: At most this many rows of a layer are sampled. Time grows with its square.
        agreement: Also compare the distances with those of the measurement before, which in
            ``analyze`` may be another model's. Layers are paired by their relative depth.
    """

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        layers: Layers | None = None,
        k: Dimensions = "auto",
        remove_components: int = 1,
        unembedding: str | None = None,
        subspaces: int = 100,
        max_rows: int = 1024,
        agreement: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, **options)
        self.remove_components = _at_least(0, "remove_components", remove_components)
        self.subspaces = _at_least(2, "subspaces", subspaces)
        self.max_rows = _at_least(remove_components + 3, "max_rows", max_rows)
        self.k = k if k == "auto" else _at_least(1, "k", k)
        if not isinstance(unembedding, str | None):
            raise SetupError("unembedding is the name of a module or parameter, such as 'head'.")
        self.layers, self.unembedding, self.agreement = layers, unembedding, agreement
        self._earlier: dict[tuple[str, int | None], tuple[list[Tensor], Readout]] = {}

    def prepare(self, subject: Subject) -> str:
        head = self._head = find_unembedding(subject, self.unembedding)
        try:
            self._k = choose_k(self.k, head.vocabulary, head.width)
        except ValueError as error:
            raise NotApplicableError(f"SubspacePGA, with the head {head.name}: {error}") from error
        if self.remove_components > head.width - 2:
            raise SetupError(
                f"Removing {self.remove_components} components from {head.width} columns leaves "
                "no distances to compare. Pass a smaller remove_components."
            )
        self._sites = self._select(subject)
        self._null = random_subspaces(head.width, self._k, self.subspaces, subject.spec.seed)
        self._readout: tuple[int, Readout] | None = None
        return (
            f"{describe_sites(subject, self._sites)}; readout: top {self._k} of {head.name}; "
            f"components removed: {self.remove_components}; up to {self.max_rows} rows"
        )

    def _select(self, subject: Subject) -> list[Site]:
        head, sites = self._head, subject.layers.select(self.layers)
        if callable(subject.spec.pool):  # it decides the width
            return sites
        misfits = [site for site in sites if count_features(site) != head.width]
        if misfits and (self.layers is not None or misfits == sites):
            kind = NotApplicableError if self.layers is None else SetupError
            raise kind(
                f"Layer {misfits[-1].name!r} has {count_features(misfits[-1])} features, but "
                f"{head.name} reads {head.width}. Choose layers of that width, as in "
                f"SubspacePGA(layers={head.name + INPUT_SUFFIX!r})."
            )
        return [site for site in sites if site not in misfits]

    def keys(self, group: str) -> list[str]:
        return [f"{metric}/{group}/{site.name}" for metric in _METRICS for site in self._sites]

    def request(self, shared: SharedPass) -> None:
        shared.request(ReadoutSubspace, self._head, self._k)
        for site in self._sites:
            shared.request(RowSample, site, self.max_rows)
            shared.request(LayerSpectrum, site)

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        earlier = self._earlier.pop((shared.group.name, self.measured_at), None)
        if self._readout is None or self._readout[0] != shared.step:  # once for all groups
            self._readout = shared.step, shared.result(ReadoutSubspace, self._head, self._k).readout
        readout, errors = self._readout[1], []
        for site in self._sites:
            try:
                values = self._measure_layer(shared, site, readout)
            except Exception as error:  # the other layers show where the trouble begins
                errors.append(error)
                continue
            for metric, value in zip(_METRICS, values, strict=True):
                yield f"{metric}/{shared.group.name}/{site.name}", value
        if errors:
            raise errors[0]
        if self.agreement:
            layers = [shared.result(RowSample, site, self.max_rows).rows() for site in self._sites]
            self._earlier[shared.group.name, shared.step] = [rows.cpu() for rows in layers], readout
            if self.measured_at is not None:
                yield from self._compare(shared.group.name, layers, readout, earlier)

    def _measure_layer(self, shared: SharedPass, site: Site, readout: Readout) -> list[float]:
        rows = shared.result(RowSample, site, self.max_rows).rows()
        z = subspace_pga(
            rows, readout, remove_components=self.remove_components, subspaces=self._null
        )
        detour = z if math.isnan(z) else float(z.is_detour)
        parts = (z, z.readout, z.null_mean, z.null_std, z.top_in_readout, detour)
        spectrum = shared.result(LayerSpectrum, site).spectrum(centered=True)
        contrasts = isotropy(spectrum), condition_number(spectrum)
        return [*(Estimate(part, z.note) for part in parts), *contrasts]

    def _compare(
        self,
        group: str,
        layers: list[Tensor],
        readout: Readout,
        earlier: tuple[list[Tensor], Readout] | None,
    ) -> Iterator[Reading]:
        unknown = Estimate.gap("the measurement before failed, or its states were lost in a resume")
        for depth, (site, rows) in enumerate(zip(self._sites, layers, strict=True), start=1):
            found = dict.fromkeys(_AGREEMENTS, unknown)
            if earlier is not None:
                others, other_readout = earlier
                other = others[max(0, round(depth * len(others) / len(layers)) - 1)]
                options = {"remove_components": self.remove_components, "seed": self.held_out.seed}
                found = asdict(readout_agreement(rows, readout, other, other_readout, **options))
            for where, value in found.items():
                yield f"pga_agreement_{where}/{group}/{site.name}", value

    def __getstate__(self) -> dict[str, Any]:
        bound = ("_head", "_sites", "_null", "_readout")
        state: dict[str, Any] = super().__getstate__() | {"_earlier": {}}
        return {name: value for name, value in state.items() if name not in bound}


def _at_least(least: int, name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SetupError(
            f"SubspacePGA's {name} must be an integer of at least {least}, not {value!r}."
        )
    return value
