"""Binding the measuring callbacks to a model, and telling the user what was inferred."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.model.bound import Subject
from geomcallbacks.model.data.held_out import HeldOut

if TYPE_CHECKING:
    from geomcallbacks.measures.base import MeasuringCallback


class Roster:
    """The callbacks that have something to measure.

    Attributes:
        owners: The callback behind each key.
        inferred: For each held-out set, what was found out about it and its callbacks.
    """

    def __init__(
        self, callbacks: Sequence["MeasuringCallback"], make_subject: Callable[[HeldOut], Subject]
    ) -> None:
        self.active: list[MeasuringCallback] = []
        self.owners: dict[str, MeasuringCallback] = {}
        subjects: dict[Hashable, Subject] = {}
        facts: dict[Hashable, dict[str, str]] = {}
        for callback in callbacks:
            identity = callback.held_out.identity()
            if identity not in subjects:
                subjects[identity] = make_subject(callback.held_out)
                facts[identity] = subjects[identity].describe()
            facts[identity][callback.label] = self._enrol(callback, subjects[identity])
        self.inferred = list(facts.values())

    def _enrol(self, callback: "MeasuringCallback", subject: Subject) -> str:
        try:
            description = callback.bind(subject)
        except NotApplicableError as error:
            if callback.required:
                raise
            return f"idle. {error}"
        for group in callback.groups:
            for key in map(callback.prefixed, callback.keys(group)):
                if (owner := self.owners.setdefault(key, callback)) is not callback:
                    raise SetupError(
                        f"{owner.label} and {callback.label} would both record {key!r}. Give one "
                        f"a prefix, as in {type(callback).__name__}(..., name='second')."
                    )
        self.active.append(callback)
        return description

    def describe(self) -> str:
        width = max((len(name) for facts in self.inferred for name in facts), default=0)
        lines = [f"  {k:<{width}}  {v}" for facts in self.inferred for k, v in facts.items()]
        return "\n".join(["geomcallbacks measures:", *lines])
