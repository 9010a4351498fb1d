"""Telling each site's axes apart, from how its tensor was made and how it grows with the batch."""

import torch
from torch import Tensor

from ..data.layout import Layout, RowOrder, growing_axis
from .tracing import OUTPUT, POOL_IT, Site, Trace

_ROUNDING = 0.02  # of bf16


def settle_axes(
    trace: Trace, larger: Trace | None, count: int, segments: Tensor | None, is_batch_first: bool
) -> None:
    """Finds each site's layout. ``larger`` is of the same examples and the first of them again."""
    output = trace.sites[OUTPUT].origin.row_inputs if OUTPUT in trace.sites else frozenset()
    for name, site in trace.sites.items():
        grown = larger.sites.get(name) if larger else None
        examples, order = _examples(site, grown, count, segments, is_batch_first)
        if (
            larger
            and order is RowOrder.BY_EXAMPLE
            and site.shape[examples] > count
            and not examples
        ):
            order = _order(trace.sums.get(name), larger.sums.get(name), count)
        site.layout = Layout(examples, _features(site, examples, trace.widths[name]), order)
        size = torch.Size(site.shape).numel()
        is_flat = len(site.shape) <= 2 and site.shape[examples] == count and not site.is_packed
        is_lost = order is RowOrder.UNKNOWN and not site.is_packed
        site.positions = None if is_flat or is_lost else size // max(1, count * site.width)
        site.follows_output = not (output and site.origin.row_inputs) or bool(
            output & site.origin.row_inputs
        )


def examples_interact(larger: Trace, count: int) -> bool:
    """Returns whether one example gives different results at the start and the end of a batch."""
    sums = [each for each in larger.sums.values() if len(each) == count + 1]
    return any(not torch.allclose(each[0], each[-1], _ROUNDING, equal_nan=True) for each in sums)


def _examples(
    site: Site, grown: Site | None, count: int, segments: Tensor | None, is_batch_first: bool
) -> tuple[int, RowOrder]:
    if site.is_packed:
        return 0, RowOrder.UNKNOWN
    if by_segment := Layout.by_segment(site.shape, count, segments):
        return by_segment.examples, by_segment.order
    if grown is not None:
        axis = growing_axis(site.shape, grown.shape, count)
        return (0, RowOrder.UNKNOWN) if axis is None else (axis, RowOrder.BY_EXAMPLE)
    # The model takes batches of one size only, or this one can't be made larger.
    fitting = [
        n for n, size in enumerate(site.shape) if size == count and n != site.origin.features
    ]
    is_batch_first |= site.origin.features == 1 and len(site.shape) > 3  # as convolutions give
    if len(fitting) > 1 and len(site.shape) > 2 and not is_batch_first:
        site.doubt = f"two axes of layer {site.name!r} may be the examples'. {POOL_IT}"
    return (fitting[0], RowOrder.BY_EXAMPLE) if fitting else (0, RowOrder.UNKNOWN)


def _order(sums: Tensor | None, more: Tensor | None, count: int) -> RowOrder:
    """Returns the order in which the first ``count`` examples' rows match in both passes."""
    if sums is None or more is None:
        return RowOrder.UNKNOWN
    by_example = (more[: len(sums)] - sums).abs().sum()
    by_position = (more.view(-1, count + 1)[:, :count].flatten() - sums).abs().sum()
    return RowOrder.BY_POSITION if by_position < by_example else RowOrder.BY_EXAMPLE


def _features(site: Site, examples: int, width: int | None) -> int:
    others = [axis for axis in range(len(site.shape)) if axis != examples]
    wide = [axis for axis in others if site.shape[axis] > 1]
    found = site.origin.features
    if found not in others and len(others) > 1:
        fitting = [axis for axis in others if site.shape[axis] == width]
        found = (fitting if len(fitting) == 1 else wide if len(wide) == 1 else [None])[0]
        if found is None:
            site.doubt = f"nothing shows which axis of layer {site.name!r} has features. {POOL_IT}"
            found = others[0] if len(others) > 2 else None
    return -1 if found not in others[:-1] or found is None else found
