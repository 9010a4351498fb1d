"""Problems as tokens: ``ADD 12,34 = 46`` letter by letter, or terser."""

import string
from typing import Literal

import numpy as np

from .tasks import BLANK, TASKS, Integers, Task

Style = Literal["characters", "terse"]

IGNORE = -100
END, PAD = "<end>", "<pad>"


class Spelling:
    """Spells problems as tokens. ``"terse"`` has one token for each task or word, and no spaces."""

    def __init__(self, style: Style) -> None:
        self.terse = style == "terse"
        words = dict.fromkeys(word for task in TASKS for word in (task.family, *task.words))
        letters = list(words) if self.terse else [*string.ascii_uppercase, " "]
        self.vocabulary = [*string.digits, *letters, ",", "=", END, PAD]
        self.context = 18 if self.terse else 24
        """The longest input: copying eight digits."""

    def encode(self, task: Task, operands: list[Integers], answers: Integers) -> Integers:
        """Returns ``(problems, 2, context)`` inputs and targets. Answer and end are scored."""
        count = len(answers)
        prompt = [self._repeated([task.family, " "], count), operands[0]]
        for operand in operands[1:]:
            prompt += [self._repeated([","], count), operand]
        prompt.append(self._repeated([" ", "=", " "], count))
        if task.words:
            answers = _ragged([self._tokens([word]) for word in task.words])[answers]
        tokens = np.hstack([*prompt, answers, self._repeated([END], count)])
        in_answer = np.arange(tokens.shape[1]) >= sum(part.shape[1] for part in prompt)

        to_front = np.argsort(tokens == BLANK, axis=1, kind="stable")
        tokens, in_answer = np.take_along_axis(tokens, to_front, 1), in_answer[to_front]
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        encoded = np.empty((count, 2, self.context), np.int64)
        encoded[:, 0], encoded[:, 1] = self.vocabulary.index(PAD), IGNORE
        written, length = targets != BLANK, inputs.shape[1]
        np.copyto(encoded[:, 0, :length], inputs, where=written)
        np.copyto(encoded[:, 1, :length], targets, where=written & in_answer[:, 1:])
        return encoded

    def decode(self, tokens: Integers) -> str:
        words = (self.vocabulary[token] for token in tokens if token != IGNORE)
        return "".join(word for word in words if word != PAD)

    def _tokens(self, words: list[str]) -> list[int]:
        pieces = [word for word in words if word != " "] if self.terse else words
        spelled = (p for word in pieces for p in ([word] if word in self.vocabulary else word))
        return [self.vocabulary.index(piece) for piece in spelled]

    def _repeated(self, words: list[str], count: int) -> Integers:
        return np.array([self._tokens(words)], np.int64).repeat(count, 0)


def _ragged(rows: list[list[int]]) -> Integers:
    width = max(map(len, rows))
    return np.array([row + [BLANK] * (width - len(row)) for row in rows])
