"""What a step does with the model's output, where that isn't a task: compare it, or fit data."""

from dataclasses import replace

from torch import nn

from ..activations.flow import BinaryOp, Origin
from ..activations.layers import Endpoint
from ..activations.tracing import OUTPUT
from ..data.batches import first_tensor
from ..steps import Step
from ..task import main_output
from .observer import Observation, Output

_NARROWEST = 4  # columns of an embedding; fewer are predictions
_JOINING = ("add", "cat", "stack", "where", "setitem")
_PRODUCTS = ("matmul", "mm", "einsum", "cdist", "cosine", "linear")


def compares_outputs(seen: Observation) -> bool:
    """Returns whether the loss sets outputs beside each other, and beside no real-valued data."""
    flow = seen.trace.flow
    given = [flow.batch[leaf] for op in seen.ops for leaf in op.other_origin.leaves - flow.fed]
    given += [op.other for op in _with_real_data(seen)]
    if any(each.ndim > 1 and each.is_floating_point() for each in given):
        return False
    for op in seen.ops:
        are_wide = all(
            x.ndim > 1 and max(x.shape[1:]) >= _NARROWEST for x in (op.activation, op.other)
        )
        is_product = any(name in op.name for name in _PRODUCTS)
        are_two = op.other_origin.depth not in (0, op.origin.depth)
        is_joined = any(name in op.name for name in _JOINING)
        if are_wide and op.other_origin.weights and not is_joined and (is_product or are_two):
            return True
    return False


def output_of(seen: Observation, is_embedding: bool) -> Output | None:
    """Returns what stands for the output where there is no task: that of the largest call."""
    main = seen.trace.main_call
    call = None if seen.step.returns_output else main.call if main else ()
    found = [each for each in seen.outputs if each.call == call and not each.head]
    flat = [each for each in found if each.tensor.ndim == 2 and is_embedding]
    return next(iter(flat + found), None)


def with_output(step: Step, seen: Observation, output: Output | None) -> Step:
    """Returns the step with this output, and limits the trace's sites to the calls behind it."""
    trace = seen.trace
    if not (step.returns_output or trace.is_in_pieces):
        trace.keep_views_behind(output.origin if output else Origin())
    if output is None:
        main = None if step.returns_output else trace.main_call
        return replace(step, call=main.call if main else None)
    trace.record(OUTPUT, None, False, output.tensor)
    takes_batch = any(each.is_as_drawn for each in trace.calls if each.call == output.call)
    return replace(step, call=output.call, main=output.leaf or main_output, takes_batch=takes_batch)


def endpoint_of(
    seen: Observation, output: Output | None, has_task: bool, is_embedding: bool
) -> Endpoint:
    """Says where the path through the model ends, for the choice of layers."""
    trace, real = seen.trace, _with_real_data(seen)
    fitted = real + [
        op for op in seen.ops if op.is_against_data and op.is_loss and op.other_origin.leaves
    ]
    if has_task and output:
        end = output.origin
    elif fitted and not is_embedding:
        end = max((op.origin for op in fitted), key=lambda origin: origin.depth)
    else:
        end = output.origin if output else seen.loss.origin if seen.loss else trace.flow.of(None)
    projector = _projector(seen) if is_embedding else None
    if (has_task or fitted) and not is_embedding:
        has_head = not (has_task and output and (output.head or compares_outputs(seen)))
    else:
        has_head = projector is None and trace.ends_in_weights(end)
    is_recurrent = isinstance(trace.writers.get(end.depth), nn.RNNBase | nn.RNNCellBase)
    head = end.depth if has_head and not is_recurrent else None
    embedding = (projector or OUTPUT) if is_embedding else None
    is_fitted = (has_task or bool(fitted)) and not is_embedding
    return Endpoint(end, head, is_fitted, _reconstructs(seen, real, output, has_task), embedding)


def _projector(seen: Observation) -> str | None:
    """Returns the name of the module to which the step hands the output straight on."""
    calls, main = [each for each in seen.trace.calls if each.is_outermost], seen.trace.main_call
    if main is None or seen.step.returns_output:
        return None
    depth = seen.trace.flow.of(main_output(main.output)).depth
    later = calls[next(n for n, each in enumerate(calls) if each is main) + 1 :]
    found = (each.name for each in later if each.given.depth == depth and each.is_trained)
    return next((name for name in found if name in seen.trace.sites), None)


def _with_real_data(seen: Observation) -> list[BinaryOp]:
    """Returns the operations with the batch's floats, or with the noise that is to be predicted."""
    found = []
    for op in seen.ops:
        is_real = any(
            seen.trace.flow.batch[leaf].is_floating_point() for leaf in op.other_origin.leaves
        )
        is_data = (is_real or op.other_origin.is_noisy) and op.other.is_floating_point()
        found += [op] if op.is_against_data and is_data else []
    return found


def _reconstructs(
    seen: Observation, fitted: list[BinaryOp], output: Output | None, has_task: bool
) -> bool:
    """Returns whether the model is to give back its input. Without a loss, shapes tell."""
    batch = seen.trace.flow.batch
    for op in fitted:
        sizes = {leaf: batch[leaf].numel() for leaf in op.origin.row_inputs}
        largest = max(sizes, key=sizes.__getitem__, default=None)
        if (
            largest in op.other_origin.leaves
            and 2 * op.other.numel() > sizes[largest]
            and not op.other_origin.is_noisy
        ):
            return True
    given = first_tensor(seen.data)
    if seen.loss or has_task or output is None or given is None or not given.is_floating_point():
        return False
    return given.shape[0] == output.tensor.shape[0] and given.numel() == output.tensor.numel()
