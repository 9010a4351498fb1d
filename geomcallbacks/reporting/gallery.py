"""Which figures a run has. The report, the dashboards and notebooks all draw from this list."""

import html
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from geomcallbacks.history.metrics import HEALTH, bare, sibling

from .plots.layers import plot_layers
from .plots.llc import plot_llc
from .plots.metrics import plot_curve, plot_metric, plot_together
from .plots.overview import MOST_ROWS, ROWS_ON_A_CARD, overview_card, plot_overview
from .plots.sheet import Sheet
from .plots.spectra import plot_hessian, plot_spectrum
from .plots.tiles import PER_SHEET, plot_tiles
from .plots.timeline import plot_timeline, timeline_card
from .view import Run, RunView, view_of

Draw = Callable[[], Sheet]

_GUIDES = {
    "overview": "Read each row from left to right: its colour is the phase at that step.",
    "timeline": "RankMe counts the directions that a layer uses. It tends to collapse early and to "
    "recover before a task is learned, but a recovery alone doesn't promise that.",
    "rankme_layers": "The last layer is on top, and dark means few directions. A top-down collapse "
    "is darkest in the top rows.",
    "probe_layers": "How well a linear map reads the answer from each layer. Bright means well.",
    "pga_layers": "Whether a layer's geometry lies in the subspace that the output head reads: "
    "blue is more than by chance, red is less.",
    "cka_layers": "How alike each layer's features are to its own at the start. 1 is unchanged.",
    "update_layers": "The norm of one step's change, over that of the weights.",
    "distance_layers": "How far the weights have moved, relative to their norm at the start.",
    "dead_layers": "The share of units that respond to none of the examples.",
    "eigenspectrum": "Later steps are darker. The dashed line is the power law fitted to the last: "
    "the larger its α, the fewer directions hold the variance.",
    "hessian_density": "Later steps are darker. Bumps far to the right are sharp directions of the "
    "loss, and mass below zero means that it isn't at a minimum.",
    "llc": "The local learning coefficient is the model's effective complexity. Dashed lines "
    "separate its stages. Trust it where the chains level off and agree.",
    "stages": "Each line is how often an event holds, given that those before it do.",
    "curvature": "The top eigenvalue is the sharpness of the loss.",
    "metrics": "Hollow dots and † mark values in doubt. Grey means that there is no value.",
}
_TITLES = {"eigenspectrum": "Eigenspectrum", "hessian_density": "Hessian density"}
_CURVE_PLOTS = {"eigenspectrum": plot_spectrum, "hessian_density": plot_hessian}
_FAMILIES = {
    "stages": ("Factors of the answer", "probability"),
    "curvature": ("Extreme Hessian eigenvalues", "eigenvalue"),
}
_SHOWN_IN_NOTEBOOK = 6


@dataclass(frozen=True)
class Section:
    """Figures of one kind, not yet drawn. Their names are groups, or metrics in ``metrics``."""

    name: str
    title: str
    guide: str
    figures: dict[str, Draw]

    def tag(self, figure: str) -> str:
        return f"{self.name}/{figure}" if figure else self.name


def sections(view: RunView) -> list[Section]:
    """Returns the sections of a report, the most telling first."""
    found = [*_phases(view), *_details(view, in_full=True), _other_metrics(view)]
    return [section for section in found if section.figures]


def _details(view: RunView, in_full: bool) -> Iterator[Section]:
    catalog = view.catalog
    by_layer = [metric for metric in catalog.layers if not catalog.is_supporting(metric)]
    first = [m for m in by_layer if catalog.is_titled(m) and catalog.about(m).panel != HEALTH]
    yield from (_layers(view, metric, in_full) for metric in first)
    yield from (*_curves(view), *_llc(view, in_full), *_families(view))
    yield from (_layers(view, metric, in_full) for metric in by_layer if metric not in first)


def dashboard_sections(view: RunView) -> list[Section]:
    """Returns small cards for a dashboard, which plots single metrics by itself."""
    groups = list(view.summaries)[:MOST_ROWS]
    timelines: dict[str, Draw] = {group: partial(timeline_card, view, group) for group in groups}
    found = [
        _section("now", "Now", _paged(partial(plot_tiles, view), groups, PER_SHEET)),
        _section(
            "overview", "Overview", _paged(partial(overview_card, view), groups, ROWS_ON_A_CARD)
        ),
        _section("timeline", "Timeline", timelines),
        *_details(view, in_full=False),
    ]
    return [section for section in found if section.figures]


def _paged(draw: Callable[[list[str]], Sheet], groups: list[str], size: int) -> dict[str, Draw]:
    pages = [groups[start : start + size] for start in range(0, len(groups), size)]
    return {
        str(n) if len(pages) > 1 else "": partial(draw, page) for n, page in enumerate(pages, 1)
    }


def _section(name: str, title: str, figures: dict[str, Draw]) -> Section:
    return Section(name, title, _GUIDES.get(bare(name), ""), figures)


def _phases(view: RunView) -> Iterator[Section]:
    if view.summaries:
        yield _section("overview", "Overview", {"": partial(plot_overview, view)})
        timelines = {group: partial(plot_timeline, view, group) for group in view.summaries}
        yield _section("timeline", "Timeline", dict(timelines))


def _layers(view: RunView, metric: str, in_full: bool) -> Section:
    catalog = view.catalog
    figures: dict[str, Draw] = {
        g: partial(plot_layers, view, g, metric, grows=in_full) for g in catalog.layers[metric]
    }
    title = f"{view.heading(metric)} {catalog.rows_of(metric)}"
    if view.has_course and bare(metric) in _GUIDES:
        return _section(metric, title, figures)
    return Section(metric, title, "", figures)


def _curves(view: RunView) -> Iterator[Section]:
    for metric, groups in view.catalog.curves.items():
        if plot := _CURVE_PLOTS.get(name := bare(metric)):
            title = _of_callback(_TITLES[name], metric)
            yield _section(metric, title, {g: partial(plot, view, g, metric) for g in groups})
        elif name != "llc_traces":
            yield _section(
                metric, metric, {g: partial(plot_curve, view, metric, g) for g in groups}
            )


def _llc(view: RunView, in_full: bool) -> Iterator[Section]:
    for metric, groups in view.catalog.scalars.items():
        if bare(metric) == "llc":
            figures: dict[str, Draw] = {
                g: partial(plot_llc, view, g, metric, chains=in_full) for g in groups
            }
            yield _section(metric, view.heading(metric), figures)


def _families(view: RunView) -> Iterator[Section]:
    """Yields a section for each panel that several metrics share."""
    lines: dict[tuple[str, str], dict[str, dict[str, str]]] = {}
    for metric, keys in view.catalog.scalars.items():
        if family := _family_of(view, metric):
            by_group = lines.setdefault((family, sibling(metric, family)), {})
            for group, key in keys.items():
                by_group.setdefault(group, {})[_line_name(view, metric)] = key
    for (family, name), by_group in lines.items():
        title, label = _FAMILIES.get(family, (family, "value"))
        draw = partial(plot_together, view, label=label)
        figures: dict[str, Draw] = {g: partial(draw, g, keys) for g, keys in by_group.items()}
        yield _section(name, _of_callback(title, name), figures)


def _line_name(view: RunView, metric: str) -> str:
    if bare(metric).startswith("hessian_"):
        return view.catalog.about(metric).title.replace("Hessian ", "")
    return bare(metric).split("_", 1)[-1]


def _of_callback(title: str, metric: str) -> str:
    prefix = metric.rpartition("/")[0]
    return f"{title} ({prefix})" if prefix else title


def _family_of(view: RunView, metric: str) -> str | None:
    return view.catalog.about(metric).panel if view.has_course else None


def _other_metrics(view: RunView) -> Section:
    figures: dict[str, Draw] = {
        metric: partial(plot_metric, view, metric)
        for metric, keys in view.catalog.scalars.items()
        if not view.catalog.is_supporting(metric)
        if bare(metric) != "llc" and not _family_of(view, metric)
        if view.has_course or len(keys) > 1
    }
    return _section("metrics", "Each metric", figures)


class Gallery(Mapping[str, Sheet]):
    """A run's figures by name. Each is drawn when it is asked for."""

    def __init__(self, view: RunView) -> None:
        self._sections = sections(view)
        self._figures = {s.tag(n): draw for s in self._sections for n, draw in s.figures.items()}

    def __getitem__(self, name: str) -> Sheet:
        return self._figures[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._figures

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        return f"<{len(self)} figures: {', '.join(section.name for section in self._sections)}>"

    def _repr_html_(self) -> str:
        parts = []
        for section in self._sections:
            shown = list(section.figures.items())[:_SHOWN_IN_NOTEBOOK]
            left_out = len(section.figures) - len(shown)
            more = f" ({left_out} more by name)" if left_out else ""
            parts.append(f"<h4>{html.escape(section.title)}{more}</h4>")
            parts += (
                f'<img src="{draw().data_url()}" alt="{html.escape(section.tag(name))}" '
                'style="display: inline; max-width: 100%">'
                for name, draw in shown
            )
        return "\n".join(parts)


def figures(run: Run) -> Gallery:
    """Returns a run's figures, by names such as ``"overview"`` and ``"timeline/<group>"``.

    In a notebook, the result shows the first few of each kind.

    Args:
        run: A ``History``, or the folder of a run.
    """
    return Gallery(view_of(run))
