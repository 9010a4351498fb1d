"""Writing into a history what a Detector finds in it."""

from collections import Counter
from dataclasses import replace

from geomcallbacks.history import Event, History, Info, Measurement, topics
from geomcallbacks.history.metrics import is_forecast

from .comparison import Roadmap
from .detector import Detector
from .forecast import Forecast, Forecaster, forecast_key
from .logged_losses import with_jumps
from .plan import Plan


class Recorder:
    """Follows a growing history, and adds the events and forecasts that it lacks.

    After a resume the earlier entries are fed again, which is all the state that it needs.
    """

    def __init__(
        self, history: History, plan: Plan, forecaster: Forecaster, roadmap: Roadmap | None
    ) -> None:
        self.detector = Detector(plan, forecaster)
        self._history, self._roadmap = history, roadmap
        self._fed = self._forecasts_seen = 0
        self._recorded = Counter((event.kind, event.group) for event in history.events)

    def catch_up(self) -> list[Event]:
        """Returns the events that it added."""
        events = []
        while self._fed < len(self._history.entries):
            found = self.detector.feed(self._history.entries[self._fed])
            self._fed += 1
            self._record_forecasts()
            for event in found:
                self._recorded[event.kind, event.group] -= 1
                if self._recorded[event.kind, event.group] < 0:
                    self._history.add(event)
                    events.append(event)
        return events

    def _record_forecasts(self) -> None:
        forecasts = self.detector.forecasts[self._forecasts_seen :]
        if not forecasts:
            return
        self._forecasts_seen += len(forecasts)
        step = forecasts[0].step
        notes: dict[str, str] = {}
        values: dict[str, float | None] = {}
        for forecast in filter(self._is_news, forecasts):
            values |= forecast.by_key()
            notes |= dict.fromkeys(forecast.by_key(), forecast.reason) if forecast.reason else {}
        expected = self._roadmap.expected(self.detector.events) if self._roadmap else {}
        for group in (forecast.group for forecast in forecasts if forecast.group in expected):
            if self._is_after_last(key := f"roadmap_step/{group}", step):
                values[key] = expected[group]
        if values:
            self._history.add(Measurement(step, values, notes))

    def _is_news(self, forecast: Forecast) -> bool:
        """Whether to record a forecast. An abstention is recorded only where it ends a streak."""
        key = forecast_key("probability", forecast.group)
        if not self._is_after_last(key, forecast.step):
            return False
        last = self._history.last(key)
        interrupts = last is not None and last[0] == self._history.last_step(key)
        return forecast.probability is not None or interrupts

    def _is_after_last(self, key: str, step: int) -> bool:
        last = self._history.last_step(key)
        return last is None or step > last


def judged(history: History, plan: Plan, forecaster: Forecaster) -> History:
    """Returns the history that these measurements would have made with a live detector."""
    plan = replace(plan, forecaster=forecaster.identity)
    found = History([Info(0, topics.DETECTOR, plan.as_data() | {"names": {}})], history.run)
    found.path = history.path
    recorder = Recorder(found, plan, forecaster, None)
    for entry in with_jumps(history):
        if isinstance(entry, Measurement):
            entry = replace(
                entry, values={k: v for k, v in entry.values.items() if not is_forecast(k)}
            )
        if not isinstance(entry, Event) and getattr(entry, "topic", None) != topics.DETECTOR:
            found.add(entry)
            recorder.catch_up()
    return found
