"""docs/architecture.md lists every private name of another module that the package reads."""

import ast
import re
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from transformers import TrainerCallback

import geomcallbacks

pytestmark = pytest.mark.slow

PACKAGE = Path(geomcallbacks.__file__).parent
PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
PRIVATE = re.compile(r"_[a-zA-Z]\w+")
# Parts of metric keys, a column of W&B's exports and TensorBoard's tags; and namedtuple's methods.
NOT_NAMES = {"_layers", "_heads", "_stderr", "_step", "_overview", "_timeline", "_make", "_replace"}
NOT_NAMES |= {"_chance", "_count", "_completed", "_joint", "_r2", "_loss", "_accuracy"}
NOT_NAMES |= {
    "_average_precision",
    "_average_precision_chance",
    "_like",
    "_entropy",
    "_with_logits",
}
# The ends of hooks' and opcodes' names, and attributes of our own in stored checkpoints.
NOT_NAMES |= {"_dataloader", "_GLOBAL", "_webhook", "_forecaster", "_monitor", "_name", "_roadmap"}
NOT_NAMES |= {"_run"}
INHERITED = {name for base in (Callback, TrainerCallback) for name in vars(base)}


def foreign_names(path):
    own, used = set(), set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", None) == "self" and node.attr not in INHERITED
            (own if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used |= {*(node.module or "").split("."), *(each.name for each in node.names)}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
    return set(filter(PRIVATE.fullmatch, used - own - NOT_NAMES))


def test_the_list_is_true_and_lightnings_are_read_in_one_folder():
    found = {
        (path.relative_to(PACKAGE).as_posix(), name)
        for path in PACKAGE.rglob("*.py")
        for name in foreign_names(path)
    }
    rows = re.findall(r"(?m)^\| (\w[\w ]*) \| `(\S+\.py)` \| (.*?) \|", PAGE.read_text("utf-8"))
    assert found == {(file, name) for _, file, names in rows for name in PRIVATE.findall(names)}
    lightnings = {Path(file).parent.as_posix() for owner, file, _ in rows if owner == "Lightning"}
    assert lightnings == {"integrations/lightning"}
