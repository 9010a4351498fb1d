"""Everything that ``geomcallbacks.reporting`` exports."""

from .gallery import figures
from .page import write_report
from .plots.comparison import plot_comparison
from .plots.layers import plot_layers
from .plots.llc import plot_llc
from .plots.metrics import plot_metric
from .plots.overview import plot_overview
from .plots.spectra import plot_hessian, plot_spectrum
from .plots.timeline import plot_timeline

__all__ = [
    "figures",
    "plot_comparison",
    "plot_hessian",
    "plot_layers",
    "plot_llc",
    "plot_metric",
    "plot_overview",
    "plot_spectrum",
    "plot_timeline",
    "write_report",
]
