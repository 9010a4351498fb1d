"""An alert in the form that Slack, Discord or Teams takes, as text that mentions nobody."""

import html
import re
import urllib.parse
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from geomcallbacks.history import Event

# By path, which a proxy keeps. With /slack after it, Discord's takes Slack's form.
_DISCORD = re.compile(r"/api/(v\d+/)?webhooks/\d+/[^/]+/?$")
_TEAMS = re.compile(r"/webhookb2/|/workflows/[^/]+/triggers/")
_DISCORD_UNITS = 1900  # of UTF-16, and it takes 2,000
_TEAMS_UNITS = 4000  # of which JSON makes six bytes each at most, and it takes 28 kB


def message_for(url: str, text: str, events: Sequence[Event]) -> dict[str, Any]:
    path = urllib.parse.urlsplit(url).path
    if _DISCORD.search(path):
        # A block of code shows markup as it is. Only backticks could end it.
        shown = _shortened(text.replace("`", "\u02cb"), _DISCORD_UNITS)
        return {"content": f"```\n{shown}\n```", "allowed_mentions": {"parse": []}}
    if _TEAMS.search(path):
        return _card(_shortened(text, _TEAMS_UNITS))
    escaped = html.escape(text, quote=False)  # or a group called <!channel> would ping everybody
    return {"text": escaped, "mrkdwn": False, "events": [asdict(event) for event in events]}


def _card(text: str) -> dict[str, Any]:
    """Returns an Adaptive Card. A ``TextRun`` has no markup, unlike a ``TextBlock``."""
    lines = text.split("\n")
    blocks = [
        {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": each}]}
        for each in filter(None, [*lines[:20], " ".join(lines[20:])])
    ]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": blocks}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def _shortened(text: str, units: int) -> str:
    encoded = text.encode("utf-16-le", "replace")
    return encoded[: 2 * units].decode("utf-16-le", "ignore") + "…" * (len(encoded) > 2 * units)
