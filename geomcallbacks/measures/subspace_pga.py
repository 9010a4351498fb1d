"""Whether each layer's distances are organised for prediction."""

import math
from dataclasses import asdict, dataclass

from torch import Tensor

from geomcallbacks.checks import require_count
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import Collector, SharedPass
from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.functional import Estimate, NoteKind, condition_number, isotropy
from geomcallbacks.functional.pga import readout_agreement, subspace_pga
from geomcallbacks.functional.readout import Dimensions, Readout, choose_k, random_subspaces
from geomcallbacks.model import Group, Layers, Ranks, Site
from geomcallbacks.model.activations.tracing import INPUT_SUFFIX
from geomcallbacks.model.unembedding import Unembedding, find_unembedding

from .base import BaseMeasure
from .collectors import LayerSpectrum, RowSample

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
_NOTHING_BEFORE = NoteKind(
    "nothing_to_compare",
    "the measurement before failed, or its states were lost in a resume",
    "None: the next measurement is compared with this one.",
)


@dataclass(eq=False, kw_only=True)
class SubspacePGA(BaseMeasure):
    """Measures how much better the readout subspace keeps each layer's distances than chance.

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

    layers: Layers | None = None
    k: Dimensions = "auto"
    remove_components: int = 1
    unembedding: str | None = None
    subspaces: int = 100
    max_rows: int = 1024
    agreement: bool = False

    incidental = ("subspaces", "agreement")

    def check_settings(self) -> None:
        require_count("remove_components", self.remove_components, least=0)
        require_count("subspaces", self.subspaces, least=2)
        require_count("max_rows", self.max_rows, least=self.remove_components + 3)
        if self.k != "auto":
            require_count("k", self.k)
        if not isinstance(self.unembedding, str | None):
            raise SetupError("unembedding is the name of a module or parameter, such as 'head'.")

    def prepare(self) -> str:
        head = self._head = find_unembedding(self.model, self.unembedding)
        try:
            self._k = choose_k(self.k, head.vocabulary, head.width)
        except ValueError as error:
            raise NotApplicableError(f"SubspacePGA, with the head {head.name}: {error}") from error
        if self.remove_components > head.width - 2:
            raise SetupError(
                f"Removing {self.remove_components} components from {head.width} columns leaves "
                "no distances to compare. Pass a smaller remove_components."
            )
        self._sites = self._select()
        self._null = random_subspaces(head.width, self._k, self.subspaces, self.model.spec.seed)
        self._readout: tuple[int, Readout] | None = None
        return (
            f"{self.describe_sites(self._sites)}; readout: top {self._k} of {head.name}; "
            f"components removed: {self.remove_components}; up to {self.max_rows} rows"
        )

    def metric_names(self, group: Group) -> list[str]:
        return [f"{metric}/{site.name}" for metric in _METRICS for site in self._sites]

    def collect(self, shared: SharedPass) -> None:
        shared.request(HeadMatrix, self._head)
        for site in self._sites:
            shared.request(RowSample, site, self.max_rows)
            shared.request(LayerSpectrum, site)

    def compute(self, shared: SharedPass) -> Readings:
        earlier = self.memory.pop(shared.group.name, None)
        if self._readout is None or self._readout[0] != shared.step:  # once for all groups
            matrix = shared.result(HeadMatrix, self._head).matrix
            self._readout = shared.step, Readout.of(matrix, self._k)
        readout, errors = self._readout[1], []
        for site in self._sites:
            try:
                values = self._measure_layer(shared, site, readout)
            except Exception as error:  # the other layers show where the trouble begins
                errors.append(error)
                continue
            yield from zip((f"{metric}/{site.name}" for metric in _METRICS), values, strict=True)
        if errors:
            raise errors[0]
        if self.agreement:
            layers = [shared.result(RowSample, site, self.max_rows).rows() for site in self._sites]
            self.memory[shared.group.name] = [rows.cpu() for rows in layers], readout
            if self.measured_at is not None:
                yield from self._compare(layers, readout, earlier)

    def _select(self) -> list[Site]:
        head, sites = self._head, self.model.layers.select(self.layers)
        if callable(self.model.spec.pool):  # it decides the width
            return sites
        misfits = [site for site in sites if site.width != head.width]
        if misfits and (self.layers is not None or misfits == sites):
            kind = NotApplicableError if self.layers is None else SetupError
            raise kind(
                f"Layer {misfits[-1].name!r} has {misfits[-1].width} features, but "
                f"{head.name} reads {head.width}. Choose layers of that width, as in "
                f"SubspacePGA(layers={head.name + INPUT_SUFFIX!r})."
            )
        return [site for site in sites if site not in misfits]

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
        self, layers: list[Tensor], readout: Readout, earlier: tuple[list[Tensor], Readout] | None
    ) -> Readings:
        unknown = Estimate.gap(_NOTHING_BEFORE())
        options = {"remove_components": self.remove_components, "seed": self.model.spec.seed}
        for depth, (site, rows) in enumerate(zip(self._sites, layers, strict=True), start=1):
            found = dict.fromkeys(_AGREEMENTS, unknown)
            if earlier is not None:
                others, other_readout = earlier
                other = others[max(0, round(depth * len(others) / len(layers)) - 1)]
                found = asdict(readout_agreement(rows, readout, other, other_readout, **options))
            for where, value in found.items():
                yield f"pga_agreement_{where}/{site.name}", value


@dataclass(eq=False)
class HeadMatrix(Collector):
    """Reads the unembedding on every rank, since it may be sharded."""

    head: Unembedding

    needs_forward = False

    def finish(self, ranks: Ranks) -> None:
        with self.model.isolated():
            self.matrix = self.head.matrix()
