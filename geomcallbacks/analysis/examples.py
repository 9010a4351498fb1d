"""Reads the user's text and JSON Lines files."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import DEFAULT_GROUP

_SHAPE = '{"prompt": "2 + 2 =", "answer": "4", "group": "sums"}'
_FIELDS = ("prompt", "answer", "group")


@dataclass(frozen=True)
class Problem:
    """Holds a prompt and its answer. ``where`` names its line in a message."""

    prompt: str
    answer: str
    group: str
    where: str


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def read_passages(path: Path) -> list[str]:
    """Returns each line that isn't blank."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise SetupError(f"{path} is a table. Give plain text, or .jsonl with lines like {_SHAPE}.")
    return [line for _, line in _lines(path)]


def read_problems(path: Path) -> list[Problem]:
    problems = [_problem(line, f"Line {number} of {path}") for number, line in _lines(path)]
    spellings: dict[str, str] = {}
    for problem in problems:
        loose = unicodedata.normalize("NFKC", problem.group).casefold().rstrip(".")
        if (earlier := spellings.setdefault(loose, problem.group)) != problem.group:
            raise SetupError(
                f"{problem.where} has the group {problem.group!r}, and an earlier line "
                f"{earlier!r}. Spell them alike, or give them different names."
            )
    return problems


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = len((error.object[: error.start] + b".").splitlines())
        raise SetupError(f"Line {number} of {path} is not UTF-8. Save it as UTF-8.") from error
    if not text.strip():
        raise SetupError(f"{path} is empty.")
    for number, line in enumerate(text.split("\n"), start=1):
        if "\0" in line:
            raise SetupError(f"Line {number} of {path} holds NUL bytes. Save it as UTF-8 text.")
        if line := line.strip():
            yield number, line


def _problem(line: str, where: str) -> Problem:
    try:
        fields = json.loads(line, parse_int=str, parse_float=str)  # a number keeps its spelling
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{where} is not JSON ({error.msg} at column {error.colno}). Write one object a line, "
            f"like {_SHAPE}."
        ) from error
    if not isinstance(fields, dict):
        raise SetupError(f"{where} is not an object. Write one a line, like {_SHAPE}.")
    for key in fields:
        if key not in _FIELDS and key.strip().lower() in _FIELDS:
            raise SetupError(f"{where} has the key {key!r}. Spell it {key.strip().lower()!r}.")
    if fields.get("group") is None:
        fields["group"] = DEFAULT_GROUP
    for name in _FIELDS:
        if name not in fields:
            raise SetupError(
                f"{where} has no {name!r}, only {list(fields)}. Write it like {_SHAPE}."
            )
        if not isinstance(value := fields[name], str) or not value.strip():
            raise SetupError(f"{where} has {json.dumps(value)} as its {name}. Give it some text.")
        if any("\ud800" <= character <= "\udfff" for character in value):
            raise SetupError(f"{where} has half of a surrogate pair in its {name}. Remove it.")
    group = unicodedata.normalize("NFC", fields["group"].strip())
    return Problem(fields["prompt"], fields["answer"], group, where)
