"""Finding the padding of sequences, from the batch and from the calls that the model makes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import Leaf, fields_of, leaves_of
from ..data.layout import growing_axis
from ..huggingface import pretrained_models
from ..objective import MicroBatch
from ..task import IGNORE, are_zero_or_one
from .tracing import Site, Trace

Masks = dict[Hashable, Tensor]
"""``(examples, positions)``, true at real tokens. By where each was seen, the latest last."""
_NAMED = Leaf(("attention_mask",))
Reader = Callable[[Any], Tensor]


class PaddingWatch:
    """Collects masks from the batch and from the calls that the model makes with it.

    Attributes:
        in_batch: By the part of the batch that it reads, a function that gives a mask.
    """

    def __init__(self, model: nn.Module) -> None:
        pretrained = pretrained_models(model)
        self.in_batch: dict[Leaf, Callable[[Any], Tensor]] = {}
        self._time_first: set[Hashable] = set()
        self._readers: list[tuple[nn.Module, Callable[..., Tensor | None]]] = [
            (module, _attention_mask) for module in pretrained
        ]
        for module in model.modules():
            # Hugging Face models may give a real token, such as end-of-text, the padding index.
            pads = isinstance(module, nn.Embedding) and module.padding_idx is not None
            if pads and not pretrained:
                self._readers.append((module, _padding_index))
            elif isinstance(module, nn.MultiheadAttention):
                self._readers.append((module, _key_padding_mask))

    @contextmanager
    def masks(self, batch: Any) -> Iterator[Masks]:
        """Yields the batch's masks, to which more are added as the model runs."""
        masks: Masks = {}
        calls: Counter[int] = Counter()

        def keep(key: Hashable, mask: Tensor | None) -> None:
            if mask is not None and mask.ndim == 2:
                masks[key] = mask.T if key in self._time_first else mask

        def on_call(index: int, *call: Any) -> None:
            calls[index] += 1
            keep((index, calls[index]), self._readers[index][1](*call))

        for leaf, read in self.in_batch.items():
            with suppress(LookupError):  # it is of another group
                keep(leaf, read(batch))
        keep(_NAMED, _attention_mask(None, (), fields_of(batch) or {}))
        with ExitStack() as stack:
            for index, (module, reader) in enumerate(self._readers):
                if reader is not _padding_index or _NAMED not in masks:
                    hook = partial(on_call, index)
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield masks

    def settle(self, trace: Trace, masks: Masks, larger: Masks, count: int) -> None:
        """Finds each site's masks, from those of a dry run and of one with one more example."""
        owners = {key: _owner(key, mask, trace) for key, mask in masks.items()}
        for key, mask in masks.items():
            axis = growing_axis(mask.shape, larger[key].shape, count) if key in larger else None
            if axis == 1 or (axis is None and len(mask) != count):
                self._time_first ^= {key}
                masks[key] = mask.T
        padded = {key for key, mask in masks.items() if not mask.all()}
        for site in trace.sites.values():
            row_inputs = site.origin.row_inputs
            site.foreign_masks = frozenset(
                key
                for key, owner in owners.items()
                if (row_inputs and not row_inputs & owner if owner else key not in padded)
            )
            own = own_masks(site, masks)
            is_sequence = site.positions and len(site.shape) == 3 and site.positions > 1
            needs_mask = is_sequence and padded & own.keys()
            if needs_mask and fitting_mask(site, own, (count, site.positions or 0)) is None:
                site.is_padding_lost = True


def own_masks(site: Site, masks: Masks) -> Masks:
    return {key: mask for key, mask in masks.items() if key not in site.foreign_masks}


def fitting_mask(site: Site, masks: Mapping[Any, Tensor], shape: tuple[int, ...]) -> Tensor | None:
    """Returns the latest mask that has this shape, with or without the model's added tokens."""
    for added in dict.fromkeys([(0, 0), site.origin.added]):
        for mask in reversed(list(masks.values())):
            if (len(mask), mask.shape[1] + sum(added)) == shape:
                return nn.functional.pad(mask, added, value=True)
    return None


def _owner(key: Hashable, mask: Tensor, trace: Trace) -> frozenset[Leaf]:
    """Returns the sequence that a mask is made from, or else the first that it acts on."""
    leaves = frozenset({key}) if isinstance(key, Leaf) else trace.flow.leaves(mask)
    origins = [site.origin for site in trace.sites.values() if site.origin.row_inputs]
    if not leaves or any(leaves & origin.row_inputs for origin in origins):
        return leaves
    affected = [origin for origin in origins if leaves <= origin.leaves] or origins
    return affected[0].row_inputs if affected else leaves


def _attention_mask(_: Any, __: Any, kwargs: Any) -> Tensor | None:
    mask = kwargs.get("attention_mask")
    return mask != 0 if isinstance(mask, Tensor) else None


def _padding_index(embedding: Any, args: Any, _: Any) -> Tensor | None:
    return args[0] != embedding.padding_idx if args else None


def _key_padding_mask(_: Any, args: Any, kwargs: Any) -> Tensor | None:
    mask = args[3] if len(args) > 3 else kwargs.get("key_padding_mask")
    attends_to_others = len(args) > 1 and args[0] is not args[1]
    return None if mask is None or attends_to_others else mask == 0


def padding_in(
    batch: MicroBatch, axes: Mapping[Leaf, int], trace: Trace
) -> Iterator[tuple[Leaf, Reader]]:
    """Yields a function that gives a mask, for each mask, lengths or pad token in the batch.

    Each must mark one run of real positions in each example.
    """
    origins = [site.origin for site in trace.sites.values()]
    used = frozenset().union(*(origin.leaves for origin in origins))
    inputs = frozenset().union(*(origin.row_inputs for origin in origins))
    leaves = {
        leaf: tensor.movedim(axes.get(leaf, 0), 0)
        for leaf, tensor in leaves_of(batch.data)
        if tensor.layout == torch.strided and tensor.shape[axes.get(leaf, 0)] == batch.examples
    }
    for leaf, tensor in leaves.items():
        read = partial(_examples_first, leaf, axes.get(leaf, 0))
        if leaf in inputs and tensor.ndim == 2 and not tensor.is_floating_point():
            for token in _pad_tokens(leaf, tensor, batch.targets, trace):
                if _is_padding(tensor != token) and (tensor != token).sum(1).unique().numel() > 1:
                    yield leaf, partial(_is_not, read, token)
        elif leaf in used - inputs and tensor.ndim == 2 and are_zero_or_one(tensor):
            if _is_padding(_is_real(read, batch.data)):
                yield leaf, partial(_is_real, read)
        elif leaf not in inputs and tensor.ndim == 1 and not tensor.is_floating_point():
            for other in (each for each in leaves if each in inputs and leaves[each].ndim > 1):
                if _are_lengths(tensor, leaves[other]):
                    sequences = partial(_examples_first, other, axes.get(other, 0))
                    yield other, partial(_is_within, read, sequences)


def _pad_tokens(leaf: Leaf, tokens: Tensor, targets: Tensor | None, trace: Trace) -> list[int]:
    """Returns the tokens that the model looks for, and one that ends rows and isn't scored."""
    found = sorted(token for compared, token in trace.flow.compared if compared == leaf)
    if targets is not None and targets.shape == tokens.shape:
        last = int(tokens[:, -1].mode().values)
        is_repeated = ((tokens == last).sum(1) > 1).any()
        found += [last] if is_repeated and (targets[tokens == last] == IGNORE).all() else []
    return found


def _is_padding(real: Tensor) -> bool:
    steps = real.int().diff(dim=1)
    return bool(real.any(1).all() and ((steps <= 0).all() or (steps >= 0).all()))


def _are_lengths(lengths: Tensor, sequences: Tensor) -> bool:
    """Returns whether the sequences are constant from these lengths on, and not just before."""
    if lengths.min() < 1 or lengths.max() > sequences.shape[1]:
        return False
    places = torch.arange(sequences.shape[1], device=sequences.device)
    ends = lengths.to(sequences.device)[:, None]
    beyond, final = sequences[places >= ends], sequences[places == ends - 1]
    if not len(beyond) or beyond.unique().numel() > 1:
        return False
    return bool((final != beyond[0]).reshape(len(final), -1).any(1).float().mean() > 0.5)


def _examples_first(leaf: Leaf, axis: int, data: Any) -> Tensor:
    return leaf(data).movedim(axis, 0)


def _is_not(read: Reader, token: int, data: Any) -> Tensor:
    return read(data) != token


def _is_real(read: Reader, data: Any) -> Tensor:
    """Returns where a mask has the value that its side without padding has."""
    mask = read(data)
    return mask == mask[0, 0].where((mask[:, 0] == mask[0, 0]).all(), mask[0, -1])


def _is_within(lengths: Reader, sequences: Reader, data: Any) -> Tensor:
    like = sequences(data)
    return torch.arange(like.shape[1], device=like.device) < lengths(data).to(like.device)[:, None]
