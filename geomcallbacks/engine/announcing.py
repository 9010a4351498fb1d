"""Telling the user, and the history, what was inferred, left out or unconfirmed."""

from geomcallbacks.history import Measurement, topics
from geomcallbacks.history.catalog import as_facts
from geomcallbacks.notes import UNCONFIRMED, reason_in

from .binding import BoundMeasures
from .run import Run

_ON_TRAINING_DATA = (
    "There is no validation data, so these are measured on training batches, as the group "
    "'train'. For held-out values, write geometry_suite(HeldOut(dataset))."
)


def announce_setup(measures: BoundMeasures, run: Run) -> None:
    if inferred := measures.inferred:
        width = max(len(name) for facts in inferred for name in facts)
        lines = [f"  {k:<{width}}  {v}" for facts in inferred for k, v in facts.items()]
        run.console.say("\n".join(["geomcallbacks measures:", *lines]), once=True)
        if measures.examples.lacks_validation:
            run.console.say(_ON_TRAINING_DATA, once=True)
        run.record_facts(topics.INFERRED, {"held_out": inferred})
    for reason, labels in measures.left_out.items():
        text = f"{', '.join(labels)} can't run this model, and will measure nothing. {reason}"
        run.console.warn_once(reason, text)
    _announce_doubts(measures, run)
    if own := [measure for measure in measures.active if measure.titles]:
        groups = dict.fromkeys(group for measure in own for group in measure.groups)
        declared = {name: x for measure in own for name, x in measure.declarations().items()}
        run.record_facts(topics.TITLES, as_facts(declared) | {"groups": list(groups)})


def announce_new_doubts(measures: BoundMeasures, found: Measurement, run: Run) -> None:
    """Warns of the doubts that only a measurement could show."""
    doubts = {
        key: why for key, note in found.notes.items() if (why := reason_in(note, UNCONFIRMED))
    }
    for key in doubts.keys() - measures.unconfirmed().keys() if doubts else ():
        run.console.warn_once(key, f"{key} is {doubts[key]}. Such values raise no event.")


def _announce_doubts(measures: BoundMeasures, run: Run) -> None:
    """Warns once of each thing that is unconfirmed, however many values rest on it."""
    doubts = measures.unconfirmed()
    if doubts or run.history.info(topics.UNCONFIRMED):
        run.record_facts(topics.UNCONFIRMED, {"keys": list(doubts)})
    for doubt in dict.fromkeys(doubts.values()):
        owners = (measures.active[measures.owners[key]] for key in doubts if doubts[key] == doubt)
        labels = dict.fromkeys(owner.label for owner in owners)
        run.console.warn_once(
            doubt,
            f"Unconfirmed: {doubt}. The values of {', '.join(labels)} that rest on this carry a "
            "note, and lead to no event, forecast or stop.",
        )
