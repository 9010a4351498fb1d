"""Which metric, group and layer each key of a history stands for."""

import re
from collections.abc import Iterable

TITLES = {
    "rankme": "RankMe",
    "heldout_accuracy": "held-out accuracy",
    "heldout_r2": "held-out R²",
    "heldout_loss": "held-out loss",
    "forecast_probability": "forecast probability",
    "train_accuracy": "training accuracy",
    "train_r2": "training R²",
    "train_loss": "training loss",
    "rankme_covariance": "covariance RankMe",
    "alpha_req": "α-ReQ",
    "top_share": "top direction's share",
    "top_down": "top-down score",
    "probe_accuracy": "probe accuracy",
    "probe_r2": "probe R²",
    "probe_gap": "probe minus model",
    "probe_control": "probe on shuffled labels",
    "ridge_r2": "ridge R²",
    "ridge_accuracy": "ridge accuracy",
    "hessian_top": "top Hessian eigenvalue",
    "hessian_trace": "Hessian trace",
    "llc": "LLC",
    "llc_r_hat": "R-hat of the LLC's chains",
    "gradient_rank": "gradient rank",
    "gradient_covariance_rank": "gradient covariance rank",
    "previous_token": "previous-token attention",
    "prefix_matching": "prefix matching",
    "rankme_layers": "RankMe",
    "probe_layers": "probe score",
    "pga_layers": "PGA z-score",
    "previous_token_heads": "previous-token attention",
    "prefix_matching_heads": "prefix matching",
}
"""The metrics that the callbacks record, the most telling first."""

_SUPPORTING = re.compile(
    r"alpha_req_r2|forecast_(final_)?(low|median|high)"
    r"|llc_(localization|nbeta|step_size)|pga_null(_std)?"
    r"|probe_(coverage|initial|model_accuracy|model_r2)|rankme_floor(_step)?"
    r"|event_.*_(count|completed)|.*_(chance|stderr)|hessian_top_spread"
)
_CURVES = ("eigenspectrum", "hessian_density", "llc_traces")
_BY_LAYER = ("_layers", "_heads")
_ORDER = {name: index for index, name in enumerate(TITLES)}


def bare(metric: str) -> str:
    """A metric without the prefix of its callback."""
    return metric.rpartition("/")[2]


def is_supporting(metric: str) -> bool:
    """Whether a metric only qualifies another one, and gets no figure of its own."""
    return _SUPPORTING.fullmatch(bare(metric)) is not None


def is_stage(metric: str) -> bool:
    return bare(metric).startswith("event_") and not is_supporting(metric)


def sibling(metric: str, name: str) -> str:
    """Another metric of the same callback."""
    return metric.removesuffix(bare(metric)) + name


def title_of(metric: str) -> str:
    prefix, _, name = metric.rpartition("/")
    if name not in TITLES:
        return metric
    return f"{TITLES[name]} ({prefix})" if prefix else TITLES[name]


class Catalog:
    """Prefixes, groups and layers may all hold slashes, so keys are split at known names.

    Attributes:
        scalars: Metric to group to key. A key with no group, such as ``val_acc``, has ``""``.
        layers: Metric to group to layer to key.
        curves: Metric to group to key.
        places: Key to its metric and group.

    >>> catalog = Catalog(["b/rankme/en/fr", "b/rankme_layers/en/fr/blocks.0"])
    >>> catalog.groups, catalog.places["b/rankme_layers/en/fr/blocks.0"]
    (['en/fr'], ('b/rankme_layers', 'en/fr'))
    """

    def __init__(
        self, keys: Iterable[str], curve_keys: Iterable[str] = (), groups: Iterable[str] = ()
    ) -> None:
        self.scalars: dict[str, dict[str, str]] = {}
        self.layers: dict[str, dict[str, dict[str, str]]] = {}
        self.curves: dict[str, dict[str, str]] = {}
        self.places: dict[str, tuple[str, str]] = {}
        split = {key: _split_at_metric(key) for key in keys}
        known = list(filter(None, split.values()))
        self._groups = dict.fromkeys(groups)
        self._groups |= {rest: None for metric, rest in known if not metric.endswith(_BY_LAYER)}
        for metric, rest in known:
            if metric.endswith("_layers") and "/" in rest and self._group_in(rest) is None:
                self._groups[rest.rpartition("/")[0]] = None
        for key in sorted(split, key=lambda key: _rank(split[key])):
            self._add(key, *(split[key] or self._split_at_group(key)))
        for key in curve_keys:
            metric, group = _split_at_metric(key) or self._split_at_group(key)
            self.curves.setdefault(metric, {})[group] = key
        self.groups = list(self._groups)

    def title(self, metric: str) -> str:
        """A probe's score by layer is called as its headline is."""
        if bare(metric) == "probe_layers":
            headlines = (sibling(metric, name) for name in ("probe_accuracy", "probe_r2"))
            known = [headline for headline in headlines if headline in self.scalars]
            metric = known[0] if len(known) == 1 else metric
        return title_of(metric)

    def rows_of(self, metric: str) -> str:
        """What follows the group in a metric's keys, which need not be a layer."""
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
        """The longest group that is followed by something, which is then a layer."""
        starts = (rest[:cut] for cut in reversed(_slashes(rest)))
        return next((start for start in starts if start in self._groups), None)

    def _split_at_group(self, key: str) -> tuple[str, str]:
        cuts = _slashes(key)
        for cut in cuts:
            if (rest := key[cut + 1 :]) in self._groups or self._group_in(rest) is not None:
                return key[:cut], rest
        metric, _, rest = key.partition("/")
        return metric, rest


def _split_at_metric(key: str) -> tuple[str, str] | None:
    for cut in _slashes(key):
        name = bare(key[:cut])
        if (
            name in TITLES
            or name in _CURVES
            or name.startswith("event_")
            or name.endswith(_BY_LAYER)
        ):
            return key[:cut], key[cut + 1 :]
    return None


def _rank(split: tuple[str, str] | None) -> int:
    return _ORDER.get(bare(split[0]) if split else "", len(_ORDER))


def _slashes(text: str) -> list[int]:
    return [index for index, character in enumerate(text) if character == "/"]
