"""What each metric is: its title, direction and range, and the form of its keys.

A key is ``[<prefix>/]<metric>/<group>[/<layer>]``. The bundled measures' metrics are declared here,
so that a log can be read without torch. Any other measure stores its own in the history.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal

DEFAULT_GROUP, GROUP_PLACEHOLDER, FORECAST_PREFIX = "val", "{group}", "forecast_"
TRAINING_GROUP = "train"
HEALTH = "health"
"""The panel of the metrics by layer that matter only once something is wrong."""
STEP_LOSS, STEP_RATE = f"step_loss/{TRAINING_GROUP}", f"learning_rate/{TRAINING_GROUP}"


@dataclass(frozen=True)
class Metric:
    """Declares a metric, among the ``titles`` of a measure.

    Attributes:
        title: What figures and tables call it.
        higher_is_better: ``None`` if neither direction is.
        lowest: The least value that it can have, if there is one.
        highest: The greatest.
        role: A dashboard charts a ``headline`` for all groups together. A ``supporting`` metric
            only qualifies another, and gets no figure of its own.
        panel: The figure that it shares with others: ``stages`` or ``curvature``.
        measure: The class to add, for a detector that follows it.
    """

    title: str
    higher_is_better: bool | None = None
    lowest: float | None = None
    highest: float | None = None
    role: Literal["headline", "detail", "supporting"] = "headline"
    panel: str | None = None
    measure: str | None = None


_share = partial(Metric, higher_is_better=True, lowest=0, highest=1)
_r2 = partial(Metric, higher_is_better=True, highest=1)
_loss = partial(Metric, higher_is_better=False)
_rank = partial(Metric, higher_is_better=True, lowest=0)
_detail = partial(Metric, role="detail")
_fraction = partial(_detail, lowest=0, highest=1)
_health = partial(_detail, panel=HEALTH)
_supporting = partial(Metric, role="supporting")

METRICS = {
    "rankme": _rank("RankMe", measure="RankMe"),
    "heldout_accuracy": _share("held-out accuracy", measure="TaskAccuracy"),
    "heldout_r2": _r2("held-out R²", measure="TaskAccuracy"),
    "heldout_average_precision": _share("held-out average precision", measure="TaskAccuracy"),
    "heldout_loss": _loss("held-out loss", measure="TaskAccuracy"),
    "forecast_probability": _share("forecast probability"),
    "step_loss": _loss("step's loss", measure="TrainingHealth"),
    "learning_rate": _detail("learning rate", lowest=0),
    "train_accuracy": _share("training accuracy", role="detail"),
    "train_r2": _r2("training R²", role="detail"),
    "train_loss": _loss("training loss", role="detail"),
    "train_average_precision": _share("training average precision", role="detail"),
    "spread": _detail("normalised spread", lowest=0, measure="RankMe"),
    "embedding_spread": _detail("spread of the embedding", lowest=0, measure="RankMe"),
    "output_spread": _detail("spread of the output", lowest=0, measure="RankMe"),
    "lidar": _rank("LiDAR", measure="LiDAR"),
    "knn_accuracy": _share("k-NN accuracy", measure="KNNProbe"),
    "rankme_covariance": _rank("RankMe (covariance)", role="detail", measure="RankMe"),
    "alpha_req": _detail("α-ReQ", measure="RankMe"),
    "top_share": _fraction("top direction's share", measure="RankMe"),
    "top_down": _detail("top-down score", lowest=-1, highest=1),
    "probe_accuracy": _share("probe accuracy", role="detail", measure="LinearProbe"),
    "probe_r2": _r2("probe R²", role="detail", measure="LinearProbe"),
    "probe_gap": _detail("probe minus model"),
    "probe_control": _detail("probe on shuffled labels", highest=1),
    "ridge_r2": _r2("ridge R²", role="detail", measure="LinearProbe"),
    "ridge_accuracy": _share("ridge accuracy", role="detail", measure="LinearProbe"),
    "hessian_top": Metric("top Hessian eigenvalue", panel="curvature", measure="HessianSpectrum"),
    "hessian_trace": _detail("Hessian trace", measure="HessianSpectrum"),
    "llc": Metric("LLC", measure="LLC"),
    "llc_r_hat": _detail("R-hat of the LLC's chains", higher_is_better=False),
    "gradient_rank": _detail("gradient rank", lowest=0, measure="GradientRank"),
    "gradient_covariance_rank": _detail(
        "gradient covariance rank", lowest=0, measure="GradientRank"
    ),
    "previous_token": _fraction("previous-token attention", measure="AttentionPatterns"),
    "prefix_matching": _fraction("prefix matching", measure="AttentionPatterns"),
    "rankme_layers": _rank("RankMe", role="detail", measure="LayerwiseCollapse"),
    "probe_layers": _r2("probe score", role="detail"),
    "pga_layers": _detail("PGA z-score", measure="SubspacePGA"),
    "cka_layers": _detail("CKA with the start", highest=1, measure="Drift"),
    "update_layers": _health("relative update", lowest=0),
    "distance_layers": _health("distance moved", lowest=0),
    "gradient_layers": _health("gradient norm", lowest=0),
    "dead_layers": _health("share of dead units", lowest=0, highest=1, higher_is_better=False),
    "scale_layers": _health("scale of the activations", lowest=0, measure="LayerHealth"),
    "attention_logit_layers": _health("largest attention logit"),
    "attention_entropy_layers": _health("attention entropy", lowest=0),
    "previous_token_heads": _fraction("previous-token attention"),
    "prefix_matching_heads": _fraction("prefix matching"),
}
"""The most telling first."""
_BY_PATTERN = {
    "heldout_chance": _supporting("chance level"),
    "train_chance": _supporting("chance level in training"),
    "*_chance": _supporting("chance level of {}"),
    "*_stderr": _supporting("standard error of {}"),
    "event_*_count": _supporting("cases of the factor {}"),
    "event_*_completed": _supporting("completion of the factor {}"),
    "event_*": _share("factor {}", role="detail", panel="stages"),
    "alpha_req_r2": _supporting("R² of α-ReQ's fit"),
    "nan_share": _supporting("share of NaNs"),
    "zero_share": _supporting("share of zeros"),
    "rankme_floor": _supporting("RankMe's floor"),
    "rankme_floor_step": _supporting("step of RankMe's floor"),
    "forecast_final_*": _supporting("forecast final value, {}"),
    "forecast_low": _supporting("forecast step, low"),
    "forecast_median": _supporting("forecast step, median"),
    "forecast_high": _supporting("forecast step, high"),
    "probe_coverage": _supporting("probe's coverage"),
    "probe_initial": _supporting("probe at the start"),
    "probe_model_accuracy": _supporting("model's accuracy on the probe's rows"),
    "probe_model_r2": _supporting("model's R² on the probe's rows"),
    "llc_localization": _supporting("LLC's γ"),
    "llc_nbeta": _supporting("LLC's nβ"),
    "llc_step_size": _supporting("LLC's step size"),
    "pga_null": _supporting("PGA of random subspaces"),
    "pga_null_std": _supporting("spread of random subspaces' PGA"),
    "hessian_top_spread": _supporting("top eigenvalue's difference between halves"),
    "hessian_top_*": _detail("Hessian eigenvalue {}", panel="curvature"),
    "hessian_min": _detail("smallest Hessian eigenvalue", panel="curvature"),
}
"""The other metrics. The first that matches counts, and what its star matches fills its title."""
CURVES = ("eigenspectrum", "hessian_density", "llc_traces")
SCORES = ("heldout_accuracy", "heldout_r2", "heldout_average_precision")
"""At most 1, and higher is better. The first that is measured is the default behaviour."""
STAND_INS = {"probe_r2": "probe_accuracy", "train_r2": "train_accuracy"}
"""The metrics of a regression that play an accuracy's role."""


def key_of(name: str, group: str) -> str:
    """Returns the key of a metric, or of one of its layers, in a group.

    Examples:
        >>> key_of("rankme", "val"), key_of("rankme_layers/blocks.0", "val")
        ('rankme/val', 'rankme_layers/val/blocks.0')
    """
    metric, slash, layer = name.partition("/")
    return f"{metric}/{group}{slash}{layer}"


def groups_of(name: str | None, available: Iterable[str]) -> list[str]:
    """Returns the groups for which there is a key of this metric."""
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
    """Returns a metric without the prefix of its measure."""
    return metric.rpartition("/")[2]


@lru_cache(maxsize=4096)
def declaration(metric: str) -> Metric:
    """Returns what is known of a bundled measure's metric. Of any other, nothing is."""
    if known := METRICS.get(name := bare(metric)):
        return known
    for pattern, each in _BY_PATTERN.items():
        if match := re.fullmatch(pattern.replace("*", "(.*)"), name):
            parts = (METRICS[x].title if x in METRICS else x for x in match.groups())
            return replace(each, title=each.title.format(*parts))
    return _detail("")


def titled(metric: str, title: str) -> Metric:
    """Declares a metric by its title alone. One such as ``x_chance`` stays a supporting one."""
    return _supporting(title) if declaration(metric).role == "supporting" else Metric(title)


def is_forecast(key: str) -> bool:
    """Whether a key is a forecast's, whose gaps are abstentions and not faults."""
    return key.startswith(FORECAST_PREFIX)


def sibling(metric: str, name: str) -> str:
    """Returns another metric of the same measure."""
    return metric.removesuffix(bare(metric)) + name
