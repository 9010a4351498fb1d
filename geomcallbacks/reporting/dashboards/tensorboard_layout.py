"""TensorBoard's Custom Scalars tab, which puts related curves in one chart."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.util.tensor_util import make_tensor_proto

from geomcallbacks.detection.forecast import FIELDS, forecast_key
from geomcallbacks.history.metrics import bare

from ..view import RunView
from ..wording import capital

Charts = dict[str, list[str]]
"""By title, the keys that share a chart."""

_TOGETHER = {
    "Accuracy, chance and forecast probability": (
        "heldout_accuracy",
        "heldout_chance",
        "forecast_probability",
    ),
    "Expected step, with its 80% interval": ("forecast_low", "forecast_median", "forecast_high"),
    "Expected final value, with its 80% interval": (
        "forecast_final_low",
        "forecast_final_median",
        "forecast_final_high",
    ),
    "Probe, model and shuffled control": (
        "probe_accuracy",
        "probe_r2",
        "probe_model_accuracy",
        "probe_model_r2",
        "probe_control",
    ),
}
_MOST_OPEN = 6  # charts of a category that starts unfolded
_LARGEST_SEARCHED = 2**20  # bytes


def write_layout(writer: Any, view: RunView, prefix: str) -> None:
    """Writes our charts, and any of the user's, since TensorBoard serves only the last layout."""
    categories = {title: charts for title, charts in _categories(view) if charts}
    if not categories:
        return
    layout = layout_pb2.Layout(category=_users_categories(writer, categories))
    for title, charts in categories.items():
        category = layout.category.add(title=title, closed=len(charts) > _MOST_OPEN)
        for name, keys in charts.items():
            patterns = [f"^{re.escape(prefix + key)}$" for key in keys]
            category.chart.add(title=name).multiline.tag.extend(patterns)
    value = Summary.Value(
        tag=metadata.CONFIG_SUMMARY_TAG,
        metadata=metadata.create_summary_metadata(),
        tensor=make_tensor_proto(layout.SerializeToString()),
    )
    writer.file_writer.add_summary(Summary(value=[value]))


def _categories(view: RunView) -> Iterator[tuple[str, Charts]]:
    catalog = view.catalog
    scalars = dict(catalog.scalars)
    for name in FIELDS if view.horizon else ():  # still to come
        scalars[f"forecast_{name}"] = {group: forecast_key(name, group) for group in catalog.groups}
    leading = (metric for metric in scalars if catalog.about(metric).role == "headline")
    yield "All groups", {catalog.title(metric): [*scalars[metric].values()] for metric in leading}
    for title, names in _TOGETHER.items():
        yield title, _by_group([keys for m, keys in scalars.items() if bare(m) in names])
    stages = [keys for metric, keys in scalars.items() if catalog.about(metric).panel == "stages"]
    yield "Factors of the answer", _by_group(stages)
    for metric, groups in catalog.layers.items():
        if not catalog.is_supporting(metric):
            charts = {group: list(keys.values()) for group, keys in groups.items()}
            yield f"{capital(catalog.rows_of(metric))}: {catalog.title(metric)}", charts


def _by_group(metrics: list[dict[str, str]]) -> Charts:
    charts: Charts = {}
    for keys in metrics:
        for group, key in keys.items():
            charts.setdefault(group, []).append(key)
    return {group: keys for group, keys in charts.items() if len(keys) > 1}


def _users_categories(writer: Any, ours: dict[str, Charts]) -> list[Any]:
    """Reads the user's layout from the newest event file, which is still short."""
    writer.flush()
    files = sorted(Path(writer.get_logdir()).glob("*tfevents*"), key=lambda p: p.stat().st_mtime)
    if not files or files[-1].stat().st_size > _LARGEST_SEARCHED:
        return []
    if metadata.CONFIG_SUMMARY_TAG.encode() not in files[-1].read_bytes():
        return []
    layout = layout_pb2.Layout()
    for event in LegacyEventFileLoader(str(files[-1])).Load():
        for value in event.summary.value:
            if value.tag == metadata.CONFIG_SUMMARY_TAG:
                layout.ParseFromString(value.tensor.string_val[0])
    return [category for category in layout.category if category.title not in ours]
