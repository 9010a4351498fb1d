"""The figure class, and its two formats."""

import base64
import io
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import GraphicsContextBase, RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from numpy.typing import NDArray

from . import lettering
from .style import FONT_SIZE, INK, MUTED, RULE

WIDTH, HEIGHT = 4.2, 2.8  # inches, of a figure with one panel
CARD_HEIGHT = 2.6
"""With ``WIDTH``, the shape of an image card in TensorBoard: 361 by 215 pixels."""

_DPI = 110  # TensorBoard drops pixels to shrink an image, so more would look worse
_LABEL_DROP = 0.23  # inches
_POINTS = 72  # to the inch
_ANCHORS = {"left": ("start", 0.0), "center": ("middle", 0.5), "right": ("end", 1.0)}


class Sheet(Figure):
    """A figure that shows itself in a notebook, and never reads a name as mathematics.

    Panels are placed in inches: a layout engine would take longer than the drawing.
    """

    def __init__(self, width: float = WIDTH, height: float = HEIGHT) -> None:
        super().__init__(figsize=(width, height), dpi=_DPI, facecolor="white")
        self.set_layout_engine("none")
        FigureCanvasAgg(self)

    def panel(self, left: float, top: float, width: float, height: float) -> Axes:
        across, down = self.get_size_inches()
        axes = self.add_axes(
            (left / across, 1 - (top + height) / down, width / across, height / down)
        )
        style_axes(axes)
        axes.xaxis.set_label_coords(0.5, -_LABEL_DROP / height)  # or it measures every tick
        return axes

    def write(self, left: float, top: float, text: str, **style: Any) -> None:
        across, down = self.get_size_inches()
        style = {"size": FONT_SIZE, "color": INK, "va": "center_baseline", **style}
        self.text(left / across, 1 - top / down, text, **style)

    def entitle(self, name: str, remark: str = "", left: float = 0, top: float = 0) -> None:
        """Writes a panel's heading: a name, and a quieter remark at the right."""
        remark = lettering.fitted(remark, 28)
        room = WIDTH - 0.75 - lettering.inches(remark)
        name = lettering.fitted(name, int(room / lettering.inches("n") / 1.3))
        self.write(left + 0.14, top + 0.2, name, weight="bold", size=FONT_SIZE + 1)
        self.write(left + WIDTH - 0.55, top + 0.2, remark, color=MUTED, ha="right")

    def draw(self, renderer: RendererBase) -> None:
        with ExitStack() as stack:
            for text in self._labels():
                text.set_parse_math(False)
                text.set_usetex(False)
                if not (text.get_text().isascii() or isinstance(renderer, _BrowserRenderer)):
                    stack.enter_context(lettering.in_installed_fonts(text))
            super().draw(renderer)

    def _labels(self) -> Iterator[Text]:
        """Returns all text but the ticks', which are numbers."""
        yield from self.texts
        for legend in self.legends:
            yield from legend.get_texts()
        for axes in self.axes:
            yield from (axes.xaxis.label, axes.yaxis.label, *axes.texts)

    def pixels(self) -> NDArray[np.uint8]:
        """Renders to an array of height × width × RGB."""
        canvas = FigureCanvasAgg(self)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]

    def svg(self) -> str:
        buffer = io.StringIO()
        width, height = self.get_size_inches() * _POINTS
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        renderer = _BrowserRenderer(width, height, buffer, image_dpi=_POINTS, metadata=unsigned)
        self.set_dpi(_POINTS)
        try:
            self.draw(renderer)
        finally:
            self.set_dpi(_DPI)
        renderer.finalize()
        return buffer.getvalue()

    def data_url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg().encode()).decode()

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        FigureCanvasAgg(self).print_png(buffer)
        return buffer.getvalue()


def style_axes(axes: Axes) -> None:
    axes.set_facecolor("none")
    axes.minorticks_off()
    axes.tick_params(
        color=RULE, labelcolor=MUTED, labelsize=FONT_SIZE - 0.5, length=3, pad=2, gridOn=False
    )
    for side, spine in axes.spines.items():
        spine.set(color=RULE, visible=side in ("left", "bottom"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(color=MUTED, size=FONT_SIZE)
        axis.labelpad = 3


class _BrowserRenderer(RendererSVG):
    """Leaves text to the browser, which has fonts for every script. It is faster too."""

    def get_text_width_height_descent(
        self, s: str, prop: FontProperties, ismath: Any
    ) -> tuple[float, float, float]:
        size = prop.get_size_in_points()
        return lettering.points(s, size), 0.96 * size, 0.2 * size

    def draw_text(
        self,
        gc: GraphicsContextBase,
        x: float,
        y: float,
        s: str,
        prop: FontProperties,
        angle: float,
        ismath: Any = False,
        mtext: Text | None = None,
    ) -> None:
        # The width is an estimate, so the text is pinned at the end by which it is aligned.
        side = mtext.get_horizontalalignment() if mtext and not angle else "center"
        anchor, share = _ANCHORS[side]
        size = prop.get_size_in_points()
        attributes = {
            "transform": f"translate({x:.2f} {y:.2f}) rotate({-angle:g})",
            "x": f"{share * lettering.points(s, size):.2f}",
            "text-anchor": anchor,
            "fill": to_hex(gc.get_rgb()),
            "style": f"font: {prop.get_weight()} {size:g}px Arial, Helvetica, sans-serif",
        }
        self.writer.element("text", s, attrib=attributes)
