"""Telling someone who isn't watching: W&B alerts and a webhook."""

import json
import queue
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

from geomcallbacks.detection.detector import EVENT_KINDS
from geomcallbacks.detection.forecast.outlook import ALARM_KINDS
from geomcallbacks.errors import SetupError
from geomcallbacks.history import Event

from .messages import message_for

_MOST_LINES = 3
_TIMEOUT = 10.0  # seconds for one request
_LAST_WAIT = 3.0  # seconds for all that are pending when training ends
_PAUSES, _LONGEST_PAUSE = (0.5, 2.0, 8.0), 60  # seconds before each further try
_WANDB_TITLE, _WANDB_TEXT = 63, 4000  # characters
_URL = "Check its URL."
_ADVICE = {
    400: "It refused the JSON. It has to be Discord's or Teams', or take what Slack does.",
    429: "It limits the rate of requests. Send fewer, with alert_on.",
}
_ADVICE_BY_CLASS = {
    3: "It redirects, and an alert goes only where you sent it. Give the final URL.",
    5: "The fault is its server's.",
}


def describe_event(event: Event) -> str:
    return f"{event.group}: {event.kind} at step {event.step} ({event.message})"


def summarize_events(events: Sequence[Event]) -> Iterator[str]:
    """Yields a message for each event, but one for a jump with its effects, or many groups."""
    if causes := [event for event in events if event.kind in ("diverged", "spike")]:
        effects = [e for e in events if EVENT_KINDS[e.kind].is_problem and e not in causes]
        by_kind = {event.kind: event.message.partition(". ")[0] for event in reversed(effects)}
        lines = (f"  With it, {kind}: {evidence}." for kind, evidence in by_kind.items())
        yield "\n".join([*map(describe_event, causes), *lines])
        events = [event for event in events if event not in (*causes, *effects)]
    for kind in dict.fromkeys(event.kind for event in events):
        alike = [event for event in events if event.kind == kind]
        if len(alike) > _MOST_LINES and kind not in ALARM_KINDS:
            first, last = min(e.step for e in alike), max(e.step for e in alike)
            when = f"step {first}" if first == last else f"steps {first} to {last}"
            groups, first_group = ", ".join(event.group for event in alike), alike[0].group
            yield f"{groups}: {kind} at {when} ({first_group}: {alike[0].message})"
        else:
            yield from map(describe_event, alike)


def alert_wandb(run: Any, events: Sequence[Event]) -> None:
    title = f"Step {events[0].detected_at}: " + ", ".join(f"{e.group} {e.kind}" for e in events)
    level = "WARN" if any(EVENT_KINDS[event.kind].is_problem for event in events) else "INFO"
    text = "\n".join(map(describe_event, events))
    run.alert(title[:_WANDB_TITLE], text[:_WANDB_TEXT], level, wait_duration=0)


def check_webhook(url: str) -> str:
    try:
        parts = urllib.parse.urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname
    except ValueError:
        valid = False
    if not valid:  # the URL is a secret, so it isn't repeated
        raise SetupError("webhook must be a URL that starts with https:// or http://.")
    return url


class Webhook:
    """Posts JSON from a thread of its own, so training never waits.

    Attributes:
        failure: Why the latest alert that failed did so, and the remedy.
    """

    def __init__(self, url: str, run_name: str) -> None:
        self._url, self._run_name = url, run_name
        self.failure: str | None = None
        self._pending: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, name="webhook", daemon=True)
        self._thread.start()

    def send(self, events: Sequence[Event]) -> None:
        text = "\n".join([self._run_name, *map(describe_event, events)])
        self._pending.put(json.dumps(message_for(self._url, text, events)).encode())

    def close(self) -> None:
        self._pending.put(None)
        self._thread.join(_LAST_WAIT)
        if self._thread.is_alive() and not self.failure:
            self.failure = "before training ended. It is slow, or limits the rate of requests."

    def _deliver(self) -> None:
        while (body := self._pending.get()) is not None:
            try:
                self._post(body)
            except urllib.error.HTTPError as error:
                advice = _ADVICE.get(error.code) or _ADVICE_BY_CLASS.get(error.code // 100, _URL)
                self.failure = f"(status {error.code}). {advice}"
            except Exception as error:  # by type alone: messages may quote the URL
                kind = type(getattr(error, "reason", error)).__name__
                self.failure = f"({kind}). Check its URL, and that this machine can reach it."

    def _post(self, body: bytes) -> None:
        """Posts, and again only if the server says that it didn't take it, so none goes twice."""
        # Discord refuses urllib's own name.
        headers = {"Content-Type": "application/json", "User-Agent": "geomcallbacks"}
        request = urllib.request.Request(self._url, body, headers)
        opener = urllib.request.build_opener(_NoRedirects)
        for pause in (*_PAUSES, None):
            try:
                opener.open(request, timeout=_TIMEOUT).close()
                return
            except urllib.error.HTTPError as error:
                error.close()
                if pause is None or error.code not in (429, 503):
                    raise
                asked = re.fullmatch(r"\d+(\.\d+)?", error.headers.get("Retry-After", ""))
                time.sleep(min(float(asked[0]), _LONGEST_PAUSE) if asked else pause)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, which urllib would follow with an empty GET."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
