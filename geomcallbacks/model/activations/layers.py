"""Which layers to measure: the defaults, and the user's names, globs and types."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from geomcallbacks.errors import SetupError, UnmeasurableError, near_matches

from ..data.layout import RowOrder
from ..names import Layer, Layers, as_list, label_of, matching, named_modules, relative, within
from .flow import Origin
from .tracing import INPUT_SUFFIX, OUTPUT, Site, is_weighted

_DECODER = re.compile(r"(^|[._])dec(ode|oder)?([._\d]|$)")
_HEAD = 5  # layers; if more follow the blocks, and more than they have, they aren't the trunk


class Endpoint(NamedTuple):
    """Says where the path through a model ends.

    Attributes:
        origin: Of the output that is scored.
        head: The ``Origin.depth`` of the layer that makes that output of a representation.
        is_fitted: Whether the output is compared with targets or other data.
        reconstructs: Whether that data is the input, as in an autoencoder.
        embedding: The site whose rows the loss compares with each other.
    """

    origin: Origin
    head: int | None
    is_fitted: bool
    reconstructs: bool
    embedding: str | None


class LayerIndex:
    """Selects among the sites of one traced model.

    Attributes:
        split: The sites of which each rank has only a part. They are never selected.
    """

    def __init__(
        self,
        model: nn.Module,
        sites: Mapping[str, Site],
        endpoint: Endpoint,
        path: str | None,
        split: Collection[str],
    ) -> None:
        self._modules = named_modules(model)
        self._sites = {name: site for name, site in sites.items() if name not in split}
        self.endpoint, self._path, self.split = endpoint, path, split

    def select(self, layers: Layers | None = None) -> list[Site]:
        """Returns the sites that ``layers`` names, in the order in which they run."""
        if layers is None:
            return list(self._defaults)
        if not (wanted := as_list(layers)):
            raise SetupError("layers is empty. Name some, or leave it out to get the defaults.")
        names = {name for layer in wanted for name in self._matches(layer)}
        return [site for name, site in self._sites.items() if name in names]

    def headline(self, layer: Layer | None = None) -> Site:
        """Returns the last of the selected sites."""
        return self.select(layer)[-1]

    def output(self) -> Site | None:
        return self._sites.get(OUTPUT)

    def embedding(self) -> Site | None:
        site = self._sites.get(self.endpoint.embedding or "")
        return (
            site if site and site.layout.order is not RowOrder.UNKNOWN and site.width > 1 else None
        )

    def feeds_output(self, module: nn.Module | None) -> bool:
        """Returns whether a layer with weights is known to have a part in the output."""
        if module is None or not (is_weighted(module) or isinstance(module, nn.Embedding)):
            return False
        sites = (x for x in self._sites.values() if x.module is module and not x.is_input)
        return any(map(self._is_on_path, sites))

    def _matches(self, layer: Layer) -> list[str]:
        sites, label = self._sites, label_of(layer)
        found = self._named(layer) or self._named(relative(layer, self._path) or OUTPUT)
        if found and all(name in self.split for name in found):
            raise UnmeasurableError(
                f"Each rank has only a part of layer {label!r}. Choose one that comes after "
                "the ranks have joined their parts."
            )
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

    @cached_property
    def _defaults(self) -> list[Site]:
        """The trunk's blocks, or else its hidden states, on the way to the head."""
        blocks, branches = self._blocks()
        stack, output = self._plain_stack(branches), self.output()
        if self.endpoint.reconstructs:
            blocks, stack = _encoder(blocks, stack)
        elif blocks and stack:
            after = sum(_depth(site) >= _depth(blocks[-1]) for site in stack)
            blocks = [] if after > max(_HEAD, len(stack) - after) else blocks
        found = _seen_by_all(blocks, stack) or self._without_hidden_states()
        if not found:
            raise UnmeasurableError(
                "Found no layer to measure. Return activations from HeldOut(forward=...) and "
                "pass layer='output'."
            )
        narrow = {1, output.width if output and self.endpoint.is_fitted else 1}
        while found[-1].width in narrow and any(x.width > found[-1].width for x in found):
            found.pop()  # the head has several layers
        return found

    def _without_hidden_states(self) -> list[Site]:
        """Returns the output or, if that is one number, the embeddings whose product it is."""
        output = self.output()
        made = (x for x in self._sites.values() if x.module and x.origin.weights and x.width > 1)
        towers = [site for site in made if self._is_on_path(site)]
        return (
            towers if towers and (not output or output.width == 1) else [output] if output else []
        )

    def _is_on_path(self, site: Site) -> bool:
        end = self.endpoint.origin
        return not (end.weights and site.origin.weights) or end.follows(site.origin.depth)

    def _is_before_head(self, site: Site) -> bool:
        head = self.endpoint.head
        return self._is_on_path(site) and not (head and site.origin.follows(head))

    def _blocks(self) -> tuple[list[Site], list[str]]:
        """Returns the repeated modules that feed each other, and those that lie side by side."""
        # Siblings of one class whose names differ only in a number: h.0 and h.1, block1 and block2.
        families: dict[object, list[Site]] = defaultdict(list)
        for name, site in self._sites.items():
            if site.module is not None and not site.is_input and _is_composite(site.module):
                is_listed = isinstance(self._modules[name.rpartition(".")[0]], nn.ModuleList)
                families[re.sub(r"\d+$", "", name), is_listed or type(site.module)].append(site)
        blocks: list[str] = []
        branches: list[str] = []
        for family in families.values():
            names = [site.name for site in family]
            parent = self._modules[names[0].rpartition(".")[0]]
            is_listed = isinstance(parent, nn.ModuleList)
            if len(family) > 1:
                pairs = pairwise(site.origin for site in family)
                is_stack = any(not a.weights or b.follows(a.depth) for a, b in pairs)
                # Where the last holds the head and the others end alike, all give predictions.
                is_alike = family[-2].is_preactivation or not isinstance(
                    family[-1].module, nn.Sequential
                )
                is_head = is_alike and not self._is_trunk(family[-1])
                (branches if not is_stack else [] if is_head else blocks).extend(names)
            elif is_listed:  # of several alike, only one may have run
                siblings = (named_modules(child)[""] for child in parent.children())
                is_alone = sum(type(x) is type(family[0].module) for x in siblings) == 1
                (blocks if is_alone else branches).extend(names)
        chosen = set(blocks) - set(within(blocks, branches))
        names = [n for n, site in self._sites.items() if n in chosen and self._is_trunk(site)]
        return [self._sites[name] for name in _outermost(names)], branches

    def _is_trunk(self, block: Site) -> bool:
        """Returns whether a block is part of the trunk, and no head.

        Without targets, one that ends in weights is a head only if it is a plain stack.
        """
        is_stack = isinstance(block.module, nn.Sequential) and is_weighted(block.module[-1])
        return (self._is_before_head if self.endpoint.is_fitted or is_stack else self._is_on_path)(
            block
        )

    def _plain_stack(self, branches: list[str]) -> list[Site]:
        """Returns what each weighted layer gets from an earlier one, after its activation."""
        sites = self._sites
        weighted = [
            name
            for name, site in sites.items()
            if site.module is not None and not site.is_input and is_weighted(site.module)
        ]
        names = [name for name in _outermost(weighted) if self._is_on_path(sites[name])]
        aside = {
            name for name in within(names, branches) if _depth(sites[name]) != self.endpoint.head
        }
        names = [name for name in names if name not in aside]
        inputs = [sites[name + INPUT_SUFFIX] for name in names if name + INPUT_SUFFIX in sites]
        hidden = [site for site in inputs if site.origin.weights and self._is_before_head(site)]
        output = self.output()
        is_deeper = output and all(output.origin.depth > site.origin.depth for site in hidden)
        return (
            [*hidden, output] if output and is_deeper and self._is_before_head(output) else hidden
        )


def _encoder(blocks: list[Site], stack: list[Site]) -> tuple[list[Site], list[Site]]:
    """Cuts both at the bottleneck, and before a latent's noise and anything called a decoder."""
    inner = set(within([site.name for site in stack], [site.name for site in blocks]))
    sites = sorted([*blocks, *(x for x in stack if x.name not in inner)], key=_depth)
    decoders = [site.origin.depth for site in stack if _DECODER.search(site.name)]
    sites = [site for site in sites if site.origin.depth <= min(decoders, default=math.inf)]
    if not (sites := [site for site in sites if not site.origin.is_noisy] or sites):
        return blocks, stack
    last = min(reversed(sites), key=lambda site: math.prod(site.shape))
    is_clean = not last.origin.is_noisy
    blocks, stack = (
        [x for x in each if _depth(x) <= _depth(last) and not (is_clean and x.origin.is_noisy)]
        for each in (blocks, stack)
    )
    return blocks, stack


def _seen_by_all(blocks: list[Site], stack: list[Site]) -> list[Site]:
    """Prefers sites whose rows can be traced to the examples, and blocks that run once."""
    for sites in (blocks, stack):
        traced = [x for x in sites if x.layout.order is not RowOrder.UNKNOWN or x.is_packed]
        if traced:
            return [site for site in traced if site.calls == 1 or sites is stack] or traced
    return list(blocks or stack)


def _depth(site: Site) -> int:
    return site.origin.depth


def _is_composite(module: nn.Module) -> bool:
    return not is_weighted(module) and any(map(is_weighted, module.modules()))


def _outermost(names: list[str]) -> list[str]:
    chosen = set(names)
    return [
        name
        for name in names
        if not any(name[:dot] in chosen for dot, char in enumerate(name) if char == ".")
    ]
