"""The measures, one a file, and what a measure of one's own is made from. None needs Lightning."""

from geomcallbacks.engine.shared_pass import Collector, LayerCollector, SharedPass

from .collectors import LayerSpectrum, RowSample

__all__ = ["Collector", "LayerCollector", "LayerSpectrum", "RowSample", "SharedPass"]
