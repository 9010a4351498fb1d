"""Finding the way in which a model runs: in which precision, and on whole weights or in pieces."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.checks import is_a
from geomcallbacks.errors import SetupError, describe_error, is_out_of_memory

from .bound import BoundModel
from .data.batches import plain
from .data.held_out import HeldOut
from .host import Examples, Host
from .parallel.engines import WAY_OUT, tensor_parallel_size
from .runner import Needs

_EXACT, _SAME, _SAME_IN_16_BITS = 1e-5, 1e-3, 5e-2
_DIFFERS = "it gives another output on whole weights than under tensor parallelism"


def rehearsed(host: Host, spec: HeldOut, examples: Examples) -> BoundModel:
    """Binds the model on whole weights, or else through FSDP2 or tensor parallelism."""
    shards: list[Any] = [each for each in host.module.parameters() if is_a(each, "DTensor")]
    if not shards:
        return _bound(host, spec, examples, Needs())
    reason = "its shards are quantised"
    if all(type(each.detach().to_local()) is Tensor for each in shards):
        for split in sorted({1, tensor_parallel_size(host.module)}):
            try:
                model = _bound(host, spec, examples, Needs(heads_split=split))
                compare_with_engine(model)
                if not model.fault:
                    return model
                reason = _DIFFERS
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                reason = f"it fails on whole weights ({describe_error(error)})"
    return _bound(host, spec, examples, Needs(engine=reason))


def _bound(host: Host, spec: HeldOut, examples: Examples, needs: Needs) -> BoundModel:
    """Binds the model in float32, unless it runs only under autocast."""
    try:
        return BoundModel(host, spec, examples, replace(needs))
    except SetupError as error:
        if error.__cause__ is None or host.half_precision() is None:
            raise
    return BoundModel(host, spec, examples, replace(needs, autocast=True))


def compare_with_engine(model: BoundModel) -> None:
    """Checks that whole weights give the output of tensor parallelism, or notes the ``fault``.

    The model's code may count on getting only its share of the heads, and while its weights are
    near zero that doesn't show. So all ranks call this before every measurement.
    """
    needs, model.fault = model.needs, None
    if needs.engine or not model.sharded or (size := tensor_parallel_size(model.root)) == 1:
        return
    expected, errors = _output(model, replace(needs, engine="to compare")), {}
    for split in (needs.heads_split, size // needs.heads_split):
        found, errors[split] = _output(model, replace(needs, heads_split=split)), math.inf
        if expected and found and expected[0].shape == found[0].shape:
            errors[split] = _error(found[0], expected[0])
        errors[split] = max(model.host.ranks.all_gather(errors[split]))
        if errors[split] < _EXACT:
            break
    needs.heads_split = min(errors, key=errors.__getitem__)
    is_rough = any(model.host.ranks.all_gather(bool(expected and expected[1])))
    if errors[needs.heads_split] > (_SAME_IN_16_BITS if is_rough else _SAME):
        model.fault = f"The model can't be measured: {_DIFFERS}. {WAY_OUT}"


def _output(model: BoundModel, needs: Needs) -> tuple[Tensor, bool] | None:
    """Returns the first micro-batch's output, and whether any layer had 16 bits on the way."""
    usual, model.needs, sizes = model.needs, needs, set[int]()
    try:
        with model.isolated():
            batch = next(model.micro_batches(next(iter(model.groups))))
            sites = model.layers.select()
            output = model.run(batch, sites, lambda each: sizes.add(each.tensor.itemsize))
            return plain(batch.objective.forward.main(output)).float(), 2 in sizes
    except Exception:
        return None
    finally:
        model.needs = usual


def _error(found: Tensor, expected: Tensor) -> float:
    """Returns the relative error where both are finite. Measures say so if a model has diverged."""
    is_finite = found.isfinite() & expected.isfinite()
    difference, size = (torch.where(is_finite, x, 0).norm() for x in (found - expected, expected))
    return float(difference / size.clamp(min=1e-30))
