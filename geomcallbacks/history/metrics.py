"""The registry of metrics: their keys, titles and roles.

A key is ``[<prefix>/]<metric>/<group>[/<layer>]``. A measure that isn't listed here records its
titles in the history, under the topic ``TITLES``.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

DEFAULT_GROUP, GROUP_PLACEHOLDER, FORECAST_PREFIX = "val", "{group}", "forecast_"


class Metric(NamedTuple):
    title: str
    measure: str | None = None
    """The class to add, for a detector that follows this metric."""
    is_headline: bool = False
    """Whether a dashboard charts it for all groups together."""


METRICS = {
    "rankme": Metric("RankMe", "RankMe", True),
    "heldout_accuracy": Metric("held-out accuracy", "TaskAccuracy", True),
    "heldout_r2": Metric("held-out R²", "TaskAccuracy", True),
    "heldout_average_precision": Metric("held-out average precision", "TaskAccuracy", True),
    "heldout_loss": Metric("held-out loss", "TaskAccuracy", True),
    "forecast_probability": Metric("forecast probability", None, True),
    "train_accuracy": Metric("training accuracy"),
    "train_r2": Metric("training R²"),
    "train_loss": Metric("training loss"),
    "train_average_precision": Metric("training average precision"),
    "spread": Metric("normalised spread", "RankMe"),
    "embedding_spread": Metric("spread of the embedding", "RankMe"),
    "output_spread": Metric("spread of the output", "RankMe"),
    "lidar": Metric("LiDAR", "LiDAR", True),
    "knn_accuracy": Metric("k-NN accuracy", "KNNProbe", True),
    "rankme_covariance": Metric("RankMe (covariance)", "RankMe"),
    "alpha_req": Metric("α-ReQ", "RankMe"),
    "top_share": Metric("top direction's share", "RankMe"),
    "top_down": Metric("top-down score"),
    "probe_accuracy": Metric("probe accuracy", "LinearProbe"),
    "probe_r2": Metric("probe R²", "LinearProbe"),
    "probe_gap": Metric("probe minus model"),
    "probe_control": Metric("probe on shuffled labels"),
    "ridge_r2": Metric("ridge R²", "LinearProbe"),
    "ridge_accuracy": Metric("ridge accuracy", "LinearProbe"),
    "hessian_top": Metric("top Hessian eigenvalue", "HessianSpectrum", True),
    "hessian_trace": Metric("Hessian trace", "HessianSpectrum"),
    "llc": Metric("LLC", "LLC", True),
    "llc_r_hat": Metric("R-hat of the LLC's chains"),
    "gradient_rank": Metric("gradient rank", "GradientRank"),
    "gradient_covariance_rank": Metric("gradient covariance rank", "GradientRank"),
    "previous_token": Metric("previous-token attention", "AttentionPatterns"),
    "prefix_matching": Metric("prefix matching", "AttentionPatterns"),
    "rankme_layers": Metric("RankMe", "LayerwiseCollapse"),
    "probe_layers": Metric("probe score"),
    "pga_layers": Metric("PGA z-score", "SubspacePGA"),
    "previous_token_heads": Metric("previous-token attention"),
    "prefix_matching_heads": Metric("prefix matching"),
}
"""The most telling first."""
CURVES = ("eigenspectrum", "hessian_density", "llc_traces")
SCORES = ("heldout_accuracy", "heldout_r2", "heldout_average_precision")
"""At most 1, and higher is better. The first that is measured is the default behaviour."""
STAND_INS = {"probe_r2": "probe_accuracy", "train_r2": "train_accuracy"}
"""The metrics of a regression that play an accuracy's role."""
_SUPPORTING = re.compile(
    r"alpha_req_r2|(nan|zero)_share|forecast_(final_)?(low|median|high)"
    r"|llc_(localization|nbeta|step_size)|pga_null(_std)?"
    r"|probe_(coverage|initial|model_accuracy|model_r2)|rankme_floor(_step)?"
    r"|event_.*_(count|completed)|.*_(chance|stderr)|hessian_top_spread"
)


def key_of(name: str, group: str) -> str:
    """
    Examples:
        >>> key_of("rankme", "val"), key_of("rankme_layers/blocks.0", "val")
        ('rankme/val', 'rankme_layers/val/blocks.0')
    """
    metric, slash, layer = name.partition("/")
    return f"{metric}/{group}{slash}{layer}"


def groups_of(name: str | None, available: Iterable[str]) -> list[str]:
    """The groups for which there is a key of this metric."""
    if name is None:
        return []
    pattern = name if GROUP_PLACEHOLDER in name else f"{name}/"
    before, _, after = pattern.partition(GROUP_PLACEHOLDER)
    return [
        key[len(before) : len(key) - len(after)]
        for key in available
        if key.startswith(before) and key.endswith(after) and len(key) > len(before + after)
    ]


def bare(metric: str) -> str:
    """A metric without the prefix of its measure."""
    return metric.rpartition("/")[2]


def is_supporting(metric: str) -> bool:
    """Whether a metric only qualifies another one, and gets no figure of its own."""
    return _SUPPORTING.fullmatch(bare(metric)) is not None


def is_forecast(key: str) -> bool:
    """Its gaps are abstentions, and no faults."""
    return key.startswith(FORECAST_PREFIX)


def is_stage(metric: str) -> bool:
    return bare(metric).startswith("event_") and not is_supporting(metric)


def sibling(metric: str, name: str) -> str:
    """Another metric of the same measure."""
    return metric.removesuffix(bare(metric)) + name
