"""Reading a dataset so that training finds it as it was: unopened, unread and unseeded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from geomcallbacks.errors import SetupError
from geomcallbacks.interrupts import signals_deferred

from .randomness import devices_kept, private_randomness
from .snapshot import Snapshot


@contextmanager
def undisturbed(*sources: Any, seed: int) -> Iterator[None]:
    """A block in which to read datasets, with their samplers, transforms and collators."""
    snapshot = Snapshot(_refusal, is_data=True)
    with ExitStack() as stack:
        stack.enter_context(signals_deferred())
        stack.enter_context(snapshot.of(*sources))
        stack.enter_context(devices_kept())
        stack.enter_context(private_randomness(seed, snapshot.generators))
        yield


def _refusal(stream: str) -> SetupError:
    return SetupError(
        f"The data is read from an open {stream}, so the examples that we drew would be lost to "
        "training. Give the measures their own, from a stream that you open for them: "
        "HeldOut(list(itertools.islice(new_stream, 512)))."
    )
