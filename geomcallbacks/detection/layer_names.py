"""Layers' names: in keys, grouped under their modules, and in a sentence."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from os.path import commonprefix


def by_layer(values: Mapping[str, float | None], metric: str) -> dict[str, list[float]]:
    """Returns a metric's values in all groups, by layer."""
    found = defaultdict(list)
    for key, value in values.items():
        if value is not None and f"/{metric}/" in f"/{key}":
            found[key.rpartition("/")[2]].append(value)
    return found


def merged(chosen: Collection[str], everything: Iterable[str]) -> dict[str, list[str]]:
    """Groups paths under the modules that hold nothing else. The whole model is ``""``.

    Examples:
        >>> names = ["embed", "blocks.0.attn", "blocks.0.mlp", "blocks.1.attn", "head.0"]
        >>> list(merged([*names[1:3], "head.0"], names)), list(merged(names, names))
        (['blocks.0', 'head.0'], [''])
    """
    mixed = {path for name in set(everything) - set(chosen) for path in _ancestors(name)}
    groups: dict[str, list[str]] = {}
    for name in chosen:
        root = next((path for path in _ancestors(name) if path not in mixed), name)
        groups.setdefault(root, []).append(name)
    return {root and common_module(names): names for root, names in groups.items()}


def common_module(names: Iterable[str]) -> str:
    return ".".join(commonprefix([name.split(".") for name in names]))  # noqa: RUF071


def listing(names: Iterable[str], most: int = 6) -> str:
    """Joins names, and counts those that are left out.

    Examples:
        >>> listing("ab"), listing("abcde", most=2)
        ('a and b', 'a, b and 3 more')
    """
    shown = list(names)
    if len(shown) > most + 1:
        shown = [*shown[:most], f"{len(shown) - most} more"]
    return " and ".join([", ".join(shown[:-1]), shown[-1]] if len(shown) > 1 else shown)


def _ancestors(name: str) -> list[str]:
    return ["", *accumulate(name.split("."), lambda path, part: f"{path}.{part}")]
