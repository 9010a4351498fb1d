"""The measures, one a file, and what a measure of one's own is made from. None needs Lightning."""

from .collectors import LayerSpectrum, RowSample
from .shared_pass import Collector, LayerCollector, SharedPass

__all__ = ["Collector", "LayerCollector", "LayerSpectrum", "RowSample", "SharedPass"]
