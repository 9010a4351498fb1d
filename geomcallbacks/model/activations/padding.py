"""Which positions of a sequence are real, from whatever tells the model so."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ..data.batches import fields_of
from ..huggingface import pretrained_models


class PaddingWatch:
    """Collects masks from the batch and from the calls that the model makes with it."""

    def __init__(self, model: nn.Module) -> None:
        pretrained = pretrained_models(model)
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
    def masks(self, batch: Any) -> Iterator[list[Tensor]]:
        """A list of ``(examples, positions)`` masks that grows as the model runs."""
        masks: list[Tensor] = []

        def keep(mask: Tensor | None) -> None:
            if mask is not None and mask.ndim == 2:
                masks.append(mask)

        keep(_attention_mask(None, (), fields_of(batch) or {}))
        with ExitStack() as stack:
            for module, read in self._readers:
                if read is not _padding_index or not masks:
                    stack.enter_context(
                        module.register_forward_pre_hook(
                            lambda *call, read=read: keep(read(*call)), with_kwargs=True
                        )
                    )
            yield masks


def _attention_mask(_: Any, __: Any, kwargs: Any) -> Tensor | None:
    mask = kwargs.get("attention_mask")
    return mask != 0 if isinstance(mask, Tensor) else None


def _padding_index(embedding: Any, args: Any, _: Any) -> Tensor | None:
    return args[0] != embedding.padding_idx if args else None


def _key_padding_mask(_: Any, args: Any, kwargs: Any) -> Tensor | None:
    mask = args[3] if len(args) > 3 else kwargs.get("key_padding_mask")
    attends_to_others = len(args) > 1 and args[0] is not args[1]
    return None if mask is None or attends_to_others else mask == 0
