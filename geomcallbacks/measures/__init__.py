"""The measures, one a file, and what a measure of one's own is made from."""

from geomcallbacks.engine.shared_pass import Collector, LayerCollector, SharedPass
from geomcallbacks.history.metrics import Metric

from .collectors import LayerSpectrum, RowSample

__all__ = ["Collector", "LayerCollector", "LayerSpectrum", "Metric", "RowSample", "SharedPass"]
