"""Which layers to measure: the defaults, and the user's names, globs and types."""

import re
from collections import Counter
from collections.abc import Mapping

from torch import nn

from geomcallbacks.errors import SetupError, near_matches

from ..names import Layer, Layers, as_list, label_of, matching, named_modules, relative
from .tracing import INPUT_SUFFIX, OUTPUT, Site, is_weighted


class LayerIndex:
    """The sites of one traced model."""

    def __init__(
        self,
        model: nn.Module,
        sites: Mapping[str, Site],
        last_leaf: nn.Module | None,
        *,
        path: str | None,
        has_task: bool,
    ) -> None:
        self._modules = named_modules(model)
        self._sites, self._last_leaf = sites, last_leaf
        self._path = path
        self._has_task = has_task

    def select(self, layers: Layers | None = None) -> list[Site]:
        """The sites that ``layers`` names, in the order in which they run."""
        if layers is None:
            return self._repeated_blocks() or self._plain_stack()
        if not (wanted := as_list(layers)):
            raise SetupError("layers is empty. Name some, or leave it out to get the defaults.")
        names = {name for layer in wanted for name in self._matches(layer)}
        return [site for name, site in self._sites.items() if name in names]

    def headline(self, layer: Layer | None = None) -> Site:
        """The last of the selected sites."""
        return self.select(layer)[-1]

    def output(self) -> Site | None:
        return self._sites.get(OUTPUT)

    def _matches(self, layer: Layer) -> list[str]:
        sites, label = self._sites, label_of(layer)
        found = self._named(layer) or self._named(relative(layer, self._path) or OUTPUT)
        if not found:
            names = [name for name, site in sites.items() if not site.is_input]
            raise SetupError(f"The model has no layer {label!r}. {near_matches(label, names)}")
        if not (running := [name for name in found if name in sites]):
            defaults = ", ".join(repr(site.name) for site in self.select(None))
            raise SetupError(
                f"Layer {label!r} never runs on the held-out data, or returns no activations. "
                f"Choose one that does, such as {defaults}, or make it run with "
                "HeldOut(forward=...)."
            )
        return running

    def _named(self, pattern: Layer) -> list[str]:
        if isinstance(pattern, type):
            return matching(pattern, self._modules)
        if pattern in self._sites:
            return [pattern]
        suffix = INPUT_SUFFIX if pattern.endswith(INPUT_SUFFIX) else ""
        found = [name for name in matching(pattern.removesuffix(suffix), self._modules) if name]
        # "blocks.*" means the blocks, not everything inside them as well.
        running = [name for name in found if name + suffix in self._sites]
        return [name + suffix for name in _outermost(running) or found]

    def _repeated_blocks(self) -> list[Site]:
        composite = {
            name: site.module
            for name, site in self._sites.items()
            if site.module is not None and not site.is_input and _is_composite(site.module)
        }
        # Siblings of one class whose names differ only in a number: h.0 and h.1, block1 and block2.
        kinds = {name: (_unnumbered(name), type(module)) for name, module in composite.items()}
        counts = Counter(kinds.values())
        blocks = _outermost(
            [
                name
                for name, kind in kinds.items()
                if counts[kind] > 1
                or isinstance(self._modules[name.rpartition(".")[0]], nn.ModuleList)
            ]
        )
        if len(blocks) > 1 and self._is_head(composite[blocks[-1]]):
            blocks.pop()
        return [self._sites[name] for name in blocks]

    def _is_head(self, block: nn.Module) -> bool:
        return (
            isinstance(block, nn.Sequential)
            and isinstance(block[-1], nn.Linear)
            and block[-1] is self._last_leaf
        )

    def _plain_stack(self) -> list[Site]:
        """What each layer after the first receives: hidden states, after their activation."""
        sites = self._sites
        weighted = {
            name: site.module
            for name, site in sites.items()
            if site.module is not None and not site.is_input and is_weighted(site.module)
        }
        names = _outermost(list(weighted))
        hidden = [sites[name + INPUT_SUFFIX] for name in names if name + INPUT_SUFFIX in sites]
        embeds = any(isinstance(site.module, nn.Embedding) for site in sites.values())
        hidden = hidden if embeds else hidden[1:]
        last = weighted[names[-1]] if names else None
        has_head = not isinstance(last, nn.RNNBase) and (
            last is self._last_leaf or (self._has_task and self._path is None)
        )
        if not (hidden and has_head) and OUTPUT in sites:
            hidden.append(sites[OUTPUT])
        if not hidden:
            raise SetupError(
                "Found no layer to measure. Return activations from HeldOut(forward=...) and "
                "pass layer='output'."
            )
        return hidden


def _is_composite(module: nn.Module) -> bool:
    return not is_weighted(module) and any(map(is_weighted, module.modules()))


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+$", "", name)


def _outermost(names: list[str]) -> list[str]:
    chosen = set(names)
    return [
        name
        for name in names
        if not any(name[:dot] in chosen for dot, char in enumerate(name) if char == ".")
    ]
