"""Which metric, group and layer each key of a history stands for."""

from collections.abc import Iterable, Mapping
from typing import Any

from . import topics
from .history import History
from .metrics import CURVES, METRICS, Metric, bare, declaration, sibling

_BY_LAYER = ("_layers", "_heads")
_ORDER = {name: index for index, name in enumerate(METRICS)}


class Catalog:
    """Splits a history's keys at known names, since prefixes, groups and layers may hold slashes.

    Attributes:
        scalars: Metric to group to key. A key with no group, such as ``val_acc``, has ``""``.
        layers: Metric to group to layer to key.
        curves: Metric to group to key.
        places: Key to its metric and group.

    Examples:
        >>> from geomcallbacks.history import Measurement
        >>> values = {"b/rankme/en/fr": 3.0, "b/rankme_layers/en/fr/blocks.0": 2.0}
        >>> catalog = Catalog(History([Measurement(0, values)]))
        >>> catalog.groups, catalog.places["b/rankme_layers/en/fr/blocks.0"]
        (['en/fr'], ('b/rankme_layers', 'en/fr'))
    """

    def __init__(self, history: History, groups: Iterable[str] = ()) -> None:
        self._declared = stored_declarations(history)
        self.scalars: dict[str, dict[str, str]] = {}
        self.layers: dict[str, dict[str, dict[str, str]]] = {}
        self.curves: dict[str, dict[str, str]] = {}
        self.places: dict[str, tuple[str, str]] = {}
        split = {key: _split_at_metric(key) for key in history.keys()}  # noqa: SIM118
        known = list(filter(None, split.values()))
        self._groups = dict.fromkeys(groups)
        self._groups |= {rest: None for metric, rest in known if not metric.endswith(_BY_LAYER)}
        for info in history.info(topics.TITLES):
            self._groups |= dict.fromkeys(info.data["groups"])
        for metric, rest in known:
            if metric.endswith("_layers") and "/" in rest and self._group_in(rest) is None:
                self._groups[rest.rpartition("/")[0]] = None
        for key in sorted(split, key=lambda key: _rank(split[key])):
            self._add(key, *(split[key] or self._split_at_group(key)))
        for key in history.curve_keys():
            metric, group = _split_at_metric(key) or self._split_at_group(key)
            self.curves.setdefault(metric, {})[group] = key
        self.groups = list(self._groups)

    def about(self, metric: str) -> Metric:
        """Returns a metric's declaration, whoever made it."""
        return self._declared.get(metric) or declaration(metric)

    def is_titled(self, metric: str) -> bool:
        return bool(self.about(metric).title)

    def is_supporting(self, metric: str) -> bool:
        return self.about(metric).role == "supporting"

    def title(self, metric: str) -> str:
        """Returns what to call a metric. A probe's score by layer is called as its headline is."""
        if bare(metric) == "probe_layers":
            headlines = (sibling(metric, name) for name in ("probe_accuracy", "probe_r2"))
            known = [headline for headline in headlines if headline in self.scalars]
            metric = known[0] if len(known) == 1 else metric
        if not self.is_titled(metric):
            return metric
        prefix, title = metric.rpartition("/")[0], self.about(metric).title
        return f"{title} ({prefix})" if prefix else title

    def rows_of(self, metric: str) -> str:
        """Says what follows the group in a metric's keys, which need not be a layer."""
        if metric.endswith("_heads"):
            return "by head"
        rows = next(iter(self.layers[metric].values())).keys()
        known = (
            keys for m in self.layers if m.endswith("_layers") for keys in self.layers[m].values()
        )
        return "by layer" if any(rows & keys.keys() for keys in known) else "in detail"

    def _add(self, key: str, metric: str, rest: str) -> None:
        is_whole = rest in self._groups and not metric.endswith(_BY_LAYER)
        if is_whole or (group := self._group_in(rest)) is None:
            group = rest
            self.scalars.setdefault(metric, {})[group] = key
        else:
            self.layers.setdefault(metric, {}).setdefault(group, {})[rest[len(group) + 1 :]] = key
        self.places[key] = metric, group

    def _group_in(self, rest: str) -> str | None:
        """Returns the longest group that is followed by something, which is then a layer."""
        starts = (rest[:cut] for cut in reversed(_slashes(rest)))
        return next((start for start in starts if start in self._groups), None)

    def _split_at_group(self, key: str) -> tuple[str, str]:
        for cut in sorted(_slashes(key), key=lambda cut: key[:cut] not in self._declared):
            if (rest := key[cut + 1 :]) in self._groups or self._group_in(rest) is not None:
                return key[:cut], rest
        metric, _, rest = key.partition("/")
        return metric, rest


def as_facts(declared: Mapping[str, Metric]) -> dict[str, Any]:
    """Returns declarations as the history stores them: the titles, and whatever else they say."""
    usual = vars(Metric(""))
    said = {
        name: {field: x for field, x in vars(each).items() if x != usual[field]}
        for name, each in declared.items()
    }
    titles = {name: fields.pop("title", "") for name, fields in said.items()}
    return {"titles": titles} | ({"metrics": said} if any(said.values()) else {})


def stored_declarations(history: History) -> dict[str, Metric]:
    """Returns the metrics that a run's own measures have declared."""
    return {
        name: Metric(title, **info.data.get("metrics", {}).get(name, {}))
        for info in history.info(topics.TITLES)
        for name, title in info.data["titles"].items()
    }


def _split_at_metric(key: str) -> tuple[str, str] | None:
    for cut in _slashes(key):
        name = bare(key[:cut])
        is_ours = name in METRICS or name in CURVES or name.startswith("event_")
        if is_ours or name.endswith(_BY_LAYER):
            return key[:cut], key[cut + 1 :]
    return None


def _rank(split: tuple[str, str] | None) -> int:
    return _ORDER.get(bare(split[0]) if split else "", len(_ORDER))


def _slashes(text: str) -> list[int]:
    return [index for index, character in enumerate(text) if character == "/"]
