"""Noticing a change in what a key measures, so that no jump passes for an event."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from geomcallbacks.history import History, Info, Measurement, topics
from geomcallbacks.model import BoundModel
from geomcallbacks.model.data.drawn import are_alike, largest_batch
from geomcallbacks.notes import Note, NoteKind

from .measure import AnyMeasure
from .run import Run

Definition = Mapping[str, Any]
"""A measure's ``label``, its ``settings``, and the fingerprints of its ``groups``."""

_EXAMPLES = "the examples, or their padding, changed"
_NEW_BASELINE = NoteKind(
    "new_baseline", "a new baseline: {change}", "Compare only the values from that step on."
)


def announce_changes(measures: Sequence[AnyMeasure], run: Run) -> set[str]:
    """Records how the measures are defined, and returns the labels of those on a new baseline."""
    step, console = run.now.step, run.console
    stored = [info.data["measures"] for info in run.history.info(topics.DEFINITIONS)]
    earlier = {(d["label"], g): d for listed in stored for d in listed for g in d["groups"]}
    definitions = [_define(measure) for measure in measures]
    run.record_facts(topics.DEFINITIONS, {"measures": definitions})
    reasons: dict[str, str] = {}
    changed: defaultdict[str, list[AnyMeasure]] = defaultdict(list)
    for measure, now in zip(measures, definitions, strict=True):
        for group in measure.groups:
            before = earlier.get((measure.label, group))
            for key, reason in _reasons(measure, group, before, now).items() if before else ():
                reasons[key] = reason
                changed[reason].append(measure)
    if reasons:
        run.history.add(Info(step, topics.BASELINE, {"reasons": reasons}))
    for reason, affected in changed.items():
        labels = ", ".join(dict.fromkeys(measure.label for measure in affected))
        text = f"Since this run was saved, {reason}. So a new baseline starts for {labels}"
        console.warn_once(
            reason, f"{text}: values before step {step} don't compare with later ones."
        )
    if stored and (text := _describe_groups(stored[-1], definitions)):
        console.warn_once("groups", f"Since this run was saved, its groups changed. {text}")
    return {measure.label for affected in changed.values() for measure in affected}


def announce_halving(model: BoundModel, measures: Sequence[AnyMeasure], run: Run) -> None:
    """Starts a new baseline for whatever depends on the micro-batches."""
    step, history = run.now.step, run.history
    reason = f"memory ran out, so the held-out batch size is now {largest_batch(model.drawn)}"
    run.console.say(f"At step {step} {reason}.")
    keys = [
        measure.key(metric, name)
        for measure in measures
        for name, group in (measure.groups.items() if measure.model is model else ())
        for metric in measure.metric_names(group)
        if measure.depends_on_batching(metric, group)
    ]
    if reasons := {key: reason for key in keys if key in history}:
        history.add(Info(step, topics.BASELINE, {"reasons": reasons}))


def explain_first_values(measurement: Measurement, history: History) -> None:
    """Notes why the first value on a new baseline may jump."""
    reasons = {
        k: r for info in history.info(topics.BASELINE) for k, r in info.data["reasons"].items()
    }
    for key in reasons.keys() & measurement.values.keys():
        if measurement.values[key] is not None and history.baseline(key) is None:
            note = _NEW_BASELINE(change=reasons[key])
            measurement.notes[key] = Note(note, measurement.notes.get(key))


def _define(measure: AnyMeasure) -> Definition:
    groups = {name: round(measure.model.fingerprint(name), 8) for name in measure.groups}
    return {"label": measure.label, "settings": measure.definition(), "groups": groups}


def _reasons(
    measure: AnyMeasure, group: str, before: Definition, now: Definition
) -> dict[str, str]:
    """Returns why each of a group's keys has changed its meaning, for those that have."""
    old, new = before["settings"], now["settings"]
    names = [name for name in new if old.get(name, new[name]) != new[name]]
    found = [f"{name} changed from {_shown(old[name])} to {_shown(new[name])}" for name in names]
    found += [] if are_alike(before["groups"][group], now["groups"][group]) else [_EXAMPLES]
    only_layers = names == ["layers"] and len(found) == 1
    kept = {f"/{name}/" for name in old["layers"] if name in new["layers"]} if only_layers else ()
    keys = [key for key in measure.keys(group) if not any(name in f"{key}/" for name in kept)]
    return {key: " and ".join(found) for key in keys if found and key in measure.history}


def _shown(setting: Any) -> str:
    if not isinstance(setting, list):
        return str(setting)
    shown = [*setting[:2], "...", setting[-1]] if len(setting) > 4 else setting
    return ", ".join(map(str, shown)) or "none"


def _describe_groups(before: Sequence[Definition], now: Sequence[Definition]) -> str:
    kept = {d["label"] for d in before} & {d["label"] for d in now}
    old, new = (
        dict.fromkeys(group for d in each if d["label"] in kept for group in d["groups"])
        for each in (before, now)
    )
    added = ", ".join(group for group in new if group not in old)
    gone = ", ".join(group for group in old if group not in new)
    parts = (added and f"New, with a baseline from here: {added}.", gone and f"Gone: {gone}.")
    return " ".join(filter(None, parts))
