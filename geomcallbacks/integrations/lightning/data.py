"""Drawing examples from a Trainer's validation or training data."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.model import HeldOut
from geomcallbacks.model.data.drawn import DrawnBatch
from geomcallbacks.model.data.sampling import draw_batches
from geomcallbacks.model.host import OWN_DATA, Examples, no_data
from geomcallbacks.model.isolation.contexts import isolated


def draw_from_trainer(trainer: Any, training: bool, spec: HeldOut) -> Examples:
    """Draws from the loaders' sources, since those that Lightning holds are split by rank."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    validation = validation if trainer.state.fn == "fit" else trainer.validate_loop
    source = (trainer.fit_loop if training else validation)._data_source
    module, found = trainer.lightning_module, source.instance if source.is_defined() else None
    if found is not None and source.is_module():
        # The hook may count its calls or draw numbers, so it runs on state that is thrown away.
        with isolated(module, found, seed=spec.seed):
            found = getattr(found, source.name)()
    split = "train" if training else DEFAULT_GROUP
    iterables = getattr(found, "iterables", found)
    if not (loaders := _by_name(iterables, split)):
        raise no_data(training, f"Or give Lightning {split}_dataloaders or a datamodule.")
    if any(isinstance(loader, Iterator) for loader in loaders.values()):
        kind = "training" if training else "validation"
        raise SetupError(f"The {kind} data is an iterator, which reading uses up. {OWN_DATA}")
    groups = {name: draw_batches(loader, spec) for name, loader in loaders.items()}
    is_combined = not training and getattr(found, "_mode", "sequential") != "sequential"
    return {split: zipped(groups, iterables)} if is_combined else groups


def zipped(groups: Examples, loaders: Any) -> list[DrawnBatch]:
    """Joins the batches of several loaders, as a ``CombinedLoader`` gives them to the step."""
    if not isinstance(loaders, Mapping | list | tuple):
        return next(iter(groups.values()))
    found = []
    for parts in zip(*groups.values(), strict=False):
        data = [part.data for part in parts]
        joined = dict(zip(loaders, data, strict=True)) if isinstance(loaders, Mapping) else data
        found.append(DrawnBatch(joined, parts[0].examples))
    return found


def is_stream(loaders: Any) -> bool:
    """Whether any of the loaders has no index by which to read its examples."""
    sources = (getattr(each, "dataset", each) for each in _by_name(loaders, "train").values())
    return any(isinstance(x, IterableDataset) or not hasattr(x, "__getitem__") for x in sources)


def batch_size_of(loaders: Any) -> int | None:
    """Returns the size of the batches that the loaders give together, if each tells its own."""
    found = _by_name(loaders, "train").values()
    sizes: list[Any] = [getattr(getattr(x, "batch_sampler", x), "batch_size", None) for x in found]
    return sum(sizes) if sizes and all(isinstance(size, int) for size in sizes) else None


def _by_name(found: Any, split: str) -> dict[str, Any]:
    if isinstance(found, Mapping):
        return {str(name): loader for name, loader in found.items()}
    if not isinstance(found, list | tuple):
        return {} if found is None else {split: found}
    if len(found) == 1:
        return {split: found[0]}
    return {f"{split}{index}": loader for index, loader in enumerate(found)}
