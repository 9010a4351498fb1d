"""Keeping passwords, tokens and webhooks' URLs out of everything that is stored or shown."""

import os
import re
from collections.abc import Iterable
from multiprocessing.context import get_spawning_popen
from typing import Any

MASK = "**********"

# A password; a token in the place of a user's name; a signed query.
_SECRETS = re.compile(
    r"(://[^/\s:]*:)(?!\d+[/\s])(?:[^/\n]+|\S+?)(?=@)"
    r"|(https?://)[^/\s:]+(?=@)|(://[^\s?'\"]*\?)[^\s'\"]+"
)
_SERVER = re.compile(r"\w+://[^/]*@[^/]*")


def redacted(text: str) -> str:
    """Returns the text with the secrets of its URLs masked.

    Examples:
        >>> redacted("at ftp://me:p@ss@host:21/run, or https://host/run?token=abc")
        'at ftp://me:**********@host:21/run, or https://host/run?**********'
    """
    return _SECRETS.sub(lambda found: "".join(filter(None, found.groups())) + MASK, text)


def with_password(url: str, others: Iterable[str]) -> str:
    """Fills in a masked password from another URL of the same user and server."""
    for server in (server for other in others for server in _SERVER.findall(other)):
        url = url.replace(redacted(server), server)
    return url


class Secret(os.PathLike[str]):
    """A setting that prints and pickles with its secret masked. Spawned workers get it whole."""

    def __init__(self, value: str, shown: str) -> None:
        self._value, self._shown = value, shown

    @classmethod
    def around(cls, setting: Any) -> Any:
        """Wraps a URL that has a secret, and leaves any other setting as it is."""
        has_secret = isinstance(setting, str) and redacted(setting) != setting
        return cls(setting, redacted(setting)) if has_secret else setting

    def get_secret_value(self) -> str:
        return self._value

    __fspath__ = get_secret_value

    def __str__(self) -> str:
        return self._shown

    def __repr__(self) -> str:
        return repr(self._shown)

    def __deepcopy__(self, _: Any) -> "Secret":
        return self

    def __reduce__(self) -> Any:
        # That pickle goes through a pipe to a child process. Any other may end up in a file.
        is_for_worker = get_spawning_popen() is not None
        return (Secret, (self._value, self._shown)) if is_for_worker else (str, (self._shown,))
