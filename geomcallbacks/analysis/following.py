"""PhaseDetector over a series of models."""

from collections.abc import Collection, Mapping

from geomcallbacks.console import Console, describe_error
from geomcallbacks.detection.detector import TOPIC, Plan
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL, groups_of, wire
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Info
from geomcallbacks.monitor.alerts import summarize_events
from geomcallbacks.monitor.phase_detector import PhaseDetector
from geomcallbacks.monitor.pruning import is_pruning


class Follower:
    """Records events and forecasts, and calls ``on_event``. There is nothing to stop or alert."""

    def __init__(
        self,
        detector: PhaseDetector,
        history: History,
        produced: Collection[str],
        steps: tuple[int, int],
        console: Console,
    ) -> None:
        self._detector, self._console = detector, console
        signal, behavior = detector.signal, detector.behavior
        if behavior == "heldout_accuracy" and not groups_of("heldout_accuracy", produced):
            behavior = "heldout_r2" if groups_of("heldout_r2", produced) else None
        wirings = wire(produced, signal, behavior, detector.chance)
        followed = {key for wiring in wirings.values() for key in wiring.keys.values()}
        if missing := sorted(followed - set(produced)):
            console.warn_once(
                "unmeasured",
                f"PhaseDetector follows {', '.join(missing)}, which no callback measures here, so "
                "the events that depend on it are missing.",
            )
        first, last = steps
        plan = detector.plan(wirings, last)
        named = dict(behavior) if isinstance(behavior, Mapping) else behavior
        data = plan.as_data() | {"names": {SIGNAL: signal, BEHAVIOR: named}}
        _record_plan(history, Info(first, TOPIC, data))
        self._recorder = detector.recorder(history, plan)

    def catch_up(self) -> None:
        events, on_event = self._recorder.catch_up(), self._detector.responses.on_event
        for line in summarize_events(events):
            self._console.say(line)
        for event in events:
            try:
                if on_event:
                    on_event(event)
            except Exception as error:
                if self._detector.strict or is_pruning(error):
                    raise
                self._console.warn_once("on_event", f"on_event failed ({describe_error(error)}).")


def _record_plan(history: History, info: Info) -> None:
    """A series that has grown has a later horizon, and perhaps a newer forecaster."""
    plan = Plan.from_data(info.data)
    known = next((Plan.from_data(each.data) for each in reversed(history.info(TOPIC))), None)
    if known and _followed(known) != _followed(plan):
        raise SetupError(
            "The folder holds an analysis with another PhaseDetector. Choose another folder, or "
            "try these settings on its history with replay(history, ...)."
        )
    if known != plan:
        history.add(info)


def _followed(plan: Plan) -> object:
    """What may not change. The further signals that a forecast reads may, between releases."""
    return plan.criterion, {
        group: (wiring.keys.get(SIGNAL), wiring.keys.get(BEHAVIOR), wiring.chance)
        for group, wiring in plan.wirings.items()
    }
