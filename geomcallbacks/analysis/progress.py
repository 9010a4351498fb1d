"""A bar over the models that also shows life within one, which can take minutes."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tqdm.auto import tqdm

from geomcallbacks.console import printable
from geomcallbacks.measures.base import MeasuringCallback
from geomcallbacks.model.ranks import Ranks
from geomcallbacks.monitor.measuring import Columns, Measurer


class Progress:
    """It appears only on a terminal."""

    def __init__(self, done: int, total: int) -> None:
        self._bar = tqdm(
            initial=done, total=total, unit="model", miniters=0, leave=False, disable=None
        )

    @contextmanager
    def measurer(self, callbacks: Sequence[MeasuringCallback], step: int) -> Iterator[Measurer]:
        """One model's measurer, whose forward passes and results are shown as they come."""
        passes = itertools.count(1)
        models = () if self._bar.disable else {callback.subject.model for callback in callbacks}
        with ExitStack() as stack:
            for model in models:
                hook = model.register_forward_pre_hook(lambda *_: self.show(f"pass {next(passes)}"))
                stack.enter_context(hook)
            yield _Narrated(callbacks, step, self)
        self._bar.update()

    def show(self, activity: str) -> None:
        self._bar.set_postfix_str(printable(activity), refresh=False)
        self._bar.update(0)

    def close(self) -> None:
        self._bar.close()


class _Narrated(Measurer):
    def __init__(self, due: Sequence[MeasuringCallback], step: int, progress: Progress) -> None:
        super().__init__(due, step, Ranks())
        self._progress = progress

    def _record(self, key: str, value: float | Columns) -> None:
        super()._record(key, value)
        self._progress.show(key)
