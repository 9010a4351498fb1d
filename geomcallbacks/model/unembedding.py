"""The matrix that turns a model's last hidden states into logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from geomcallbacks.errors import NotApplicableError, SetupError, near_matches

from .activations.tracing import OUTPUT, Site
from .bound import BoundModel
from .data.batches import plain
from .huggingface import pretrained_models
from .names import named_modules


@dataclass(frozen=True)
class Unembedding:
    """Holds a head, or a module's parameter of shape ``(vocabulary, width)``."""

    name: str
    module: nn.Module
    parameter: str | None
    """``None`` for a head that is more than its weight, such as one with an adapter."""
    vocabulary: int
    width: int

    def matrix(self) -> Tensor:
        """Returns the matrix. Call when isolated, and on every rank: it may be a collective."""
        if self.parameter is not None:
            return plain(getattr(self.module, self.parameter).detach())
        like = next(self.module.parameters())
        dtype = like.dtype if like.is_floating_point() else torch.float16
        axes = torch.eye(self.width, dtype=dtype, device=like.device)
        return (self.module(axes) - self.module(torch.zeros_like(axes[:1]))).T


def find_unembedding(model: BoundModel, name: str | None) -> Unembedding:
    """Finds the named module or parameter, else ``get_output_embeddings()`` or the last Linear."""
    modules = named_modules(model.module)
    with model.isolated():  # reading a parametrised weight can advance its power iteration
        if name is not None:
            return _named(name, modules)
        head = _declared_head(model.module) or _last_linear(model) or _tied_embedding(model)
        found = (_describe(path, module) for path, module in modules.items() if module is head)
        if unembedding := next(found, None):
            return unembedding
    raise NotApplicableError(
        "Found no head that maps hidden states to the model's output. Load the model with its "
        "head, or name the module or parameter with SubspacePGA(unembedding=...)."
    )


def _named(name: str, modules: dict[str, nn.Module]) -> Unembedding:
    owner, _, parameter = name.rpartition(".")
    if name in modules:
        found = _describe(name, modules[name])
    elif hasattr(modules.get(owner), parameter):
        found = _describe(name, modules[owner], parameter)
    else:
        raise SetupError(f"The model has no unembedding {name!r}. {near_matches(name, modules)}")
    if found is None:
        raise SetupError(
            f"{name!r} is no (vocabulary, width) matrix. Name a Linear, an Embedding or a weight."
        )
    return found


def _describe(name: str, module: Any, parameter: str = "weight") -> Unembedding | None:
    weight = getattr(module, parameter, None)
    is_matrix = isinstance(weight, Tensor) and weight.ndim == 2 and weight.is_floating_point()
    if parameter == "weight" and hasattr(module, "in_features"):
        is_bare = isinstance(module, nn.Linear) and is_matrix
        sizes = module.out_features, module.in_features
        return Unembedding(name, module, parameter if is_bare else None, *sizes)
    if is_matrix and weight is not None:
        return Unembedding(name, module, parameter, *weight.shape)
    return None


def _declared_head(model: nn.Module) -> nn.Module | None:
    for owner in (model, *pretrained_models(model)[:1]):
        if callable(declare := getattr(owner, "get_output_embeddings", None)):
            return declare()
    return None


def _last_linear(model: BoundModel) -> nn.Module | None:
    """Returns the last Linear, unless it is inside a block or of another size than the output."""
    if not (linears := _running(model, nn.Linear)):
        return None
    last = linears[-1]
    blocks = [site.name for site in model.layers.select(None) if not site.is_input]
    if any(last.name.startswith(f"{block}.") for block in blocks):
        return None
    fits = all(last.width in (1, *out.shape[1:]) for out in _running(model, OUTPUT))
    return last.module if fits else None


def _tied_embedding(model: BoundModel) -> nn.Module | None:
    """Returns the table of a model that ends in ``states @ embedding.weight.T``."""
    classes = [output.width for output in _running(model, OUTPUT)]
    tables = [
        table
        for site in _running(model, nn.Embedding)
        if isinstance(table := site.module, nn.Embedding)
        and table.num_embeddings in classes
        and table.num_embeddings != table.embedding_dim  # or the output may be hidden states
    ]
    return tables[0] if len(tables) == 1 else None


def _running(model: BoundModel, layer: str | type[nn.Module]) -> list[Site]:
    try:
        return model.layers.select(layer)
    except SetupError:
        return []
