"""Which parameters span a loss landscape."""

import re
from collections.abc import Sequence

from torch import nn

from geomcallbacks.errors import SetupError, near_matches

from ..names import (
    Layer,
    Layers,
    as_list,
    label_of,
    matching,
    named_modules,
    relative,
    uncompiled,
    within,
)


def select_parameters(model: nn.Module, wanted: Layers | None, path: str | None) -> list[str]:
    """Returns the names of the chosen parameters. A tied one is named once.

    Args:
        wanted: Names or globs of parameters or modules, or module types. ``None`` takes those
            that are trainable.
        path: Where ``model`` is in the user's module. Names may start with it.
    """
    if wanted is None:
        chosen = {id(p) for p in model.parameters() if p.requires_grad}
    else:
        chosen = {id(p) for pattern in as_list(wanted) for p in _matches(model, pattern, path)}
    found = {name: p for name, p in model.named_parameters() if id(p) in chosen and p.numel()}
    if not found:
        raise SetupError("No parameter is chosen or trainable. Name some with parameters=[...].")
    for name, parameter in found.items():
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
            raise SetupError(
                f"Parameter {name!r} is a {type(parameter).__name__} of {parameter.dtype}, and a "
                "loss landscape needs plain real weights. Leave it out with parameters=[...]."
            )
    return list(found)


def unparametrised(name: str) -> str:
    """Returns the name of the weight that a pruned or reparametrised parameter stands behind.

    Examples:
        >>> [unparametrised(n) for n in ("fc.weight_orig", "fc.parametrizations.weight.original1")]
        ['fc.weight', 'fc.weight']
    """
    return re.sub(r"parametrizations\.(\w+)\.original\d*$|(?<=\w)_(orig|g|v)$", r"\1", name)


def follow_parameters(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Returns what the parameters of these names are called now."""
    now = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if not (gone := {unparametrised(name) for name in set(names).difference(now)}):
        return list(names)
    kept = [name for name, _ in model.named_parameters()]
    if found := [name for name in kept if name in names or unparametrised(name) in gone]:
        return found
    raise SetupError(f"The model no longer has the parameters {', '.join(sorted(gone))}.")


def _matches(model: nn.Module, pattern: Layer, path: str | None) -> list[nn.Parameter]:
    named = {uncompiled(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    modules, label = named_modules(model, aliases=True), label_of(pattern)
    for spelling in (pattern, relative(pattern, path)):
        if found := within(named, matching(spelling, modules, named)):
            return [named[name] for name in found]
        if behind := [p for name, p in named.items() if unparametrised(name) == spelling]:
            return behind
    owners = dict.fromkeys(name.rpartition(".")[0] for name in named)
    raise SetupError(
        f"The model has no parameters in {label!r}. {near_matches(label, [*owners, *named])}"
    )
