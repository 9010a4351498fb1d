"""Telling the user, and the history, what was inferred, left out or unconfirmed."""

from geomcallbacks.console import Console
from geomcallbacks.history import Measurement, topics
from geomcallbacks.history.metrics import UNCONFIRMED

from .archive import Archive
from .binding import BoundMeasures
from .host import Host

_ON_TRAINING_DATA = (
    "There is no validation data, so these are measured on training batches, as the group "
    "'train'. For held-out values, write geometry_suite(HeldOut(dataset))."
)


def announce_setup(measures: BoundMeasures, host: Host, archive: Archive, console: Console) -> None:
    step = host.current_step()
    if measures.inferred:
        console.say(measures.describe(), once=True)
        if host.lacks_validation:
            console.say(_ON_TRAINING_DATA, once=True)
        archive.note(step, topics.INFERRED, {"held_out": measures.inferred})
    for reason, labels in measures.left_out.items():
        text = f"{', '.join(labels)} can't run this model, and will measure nothing. {reason}"
        console.warn_once(reason, text)
    _announce_doubts(measures, archive, step, console)
    if declared := measures.declared():
        archive.note(step, topics.TITLES, declared)


def announce_new_doubts(measures: BoundMeasures, found: Measurement, console: Console) -> None:
    """Warns of those that only a measurement could show."""
    notes = {key: note for key, note in found.notes.items() if note.startswith(UNCONFIRMED)}
    for key in notes.keys() - measures.unconfirmed().keys() if notes else ():
        doubt = notes[key].partition("; ")[0]
        console.warn_once(key, f"{key} is {doubt}. Such values raise no event.")


def _announce_doubts(
    measures: BoundMeasures, archive: Archive, step: int, console: Console
) -> None:
    """One warning for each thing that is unconfirmed, however many values rest on it."""
    doubts = measures.unconfirmed()
    if doubts or archive.history.info(topics.UNCONFIRMED):
        archive.note(step, topics.UNCONFIRMED, {"keys": list(doubts)})
    for doubt in dict.fromkeys(doubts.values()):
        labels = dict.fromkeys(measures.owners[key].label for key in doubts if doubts[key] == doubt)
        console.warn_once(
            doubt,
            f"Unconfirmed: {doubt}. The values of {', '.join(labels)} that rest on this carry a "
            "note, and lead to no event, forecast or stop.",
        )
