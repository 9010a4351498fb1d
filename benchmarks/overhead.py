"""What the suite adds to training: by default, with nothing due, and under Budget."""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import torch
from language_run import LanguageModel, loaders
from measuring import timed_fit

from geomcallbacks import Budget, Monitor, TrainingHealth, geometry_suite
from geomcallbacks.model.watching.optimizers import OptimizerWatch
from geomrecipes.algorithmic import Algorithmic


def nano() -> Algorithmic:
    recipe = Algorithmic(style="terse", tasks=["ADD", "MOD", "SORT"])
    recipe.measures = list
    return recipe


@contextmanager
def timed_hook() -> Iterator[list[float]]:
    """Yields the seconds of each call within the optimizer's step, which no callback covers."""
    note, within = OptimizerWatch.note, []

    def timed(*arguments: object) -> None:
        began = time.process_time()
        note(*arguments)
        within.append(time.process_time() - began)

    with mock.patch.object(OptimizerWatch, "note", timed):
        yield within


def by_default(steps: int) -> None:
    suite, options = geometry_suite(), {"max_steps": steps, "limit_val_batches": 0, "logger": True}
    with timed_hook() as within:
        spans, total = timed_fit(LanguageModel(), suite, *loaders(), **options)
    spent = sum(map(sum, spans.values())) + sum(within)
    training, measured = total - spent, suite[0].history.series("rankme/val")[0]
    after = spans["on_train_batch_end"]
    parts = {
        "measuring": sum(after[step - 1] for step in measured[1:]),
        "setup": spans["on_train_batch_start"][0],
        "the last figures": sum(spans["on_train_end"]),
    }
    parts["watching"] = spent - sum(parts.values())
    print(
        f"default, {steps} steps: {spent:.1f} s of {total:.1f} s, which adds "
        f"{spent / training:.1%} to training, for {len(measured)} measurements:",
        ", ".join(f"{name} {seconds / training:.1%}" for name, seconds in parts.items()),
    )


def watching_memory() -> None:
    """Counts what NumPy and Python hold at the peak. Of torch's, it keeps only the sample."""
    blocks = [torch.nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(14)]
    model = torch.nn.Sequential(*blocks)
    optimizer, size = torch.optim.SGD(model.parameters()), 0
    for parameter in model.parameters():
        parameter.grad, size = torch.ones_like(parameter), size + parameter.nbytes
    Monitor(torch.nn.Linear(1, 1), [TrainingHealth()]).close()  # so that imports don't count
    tracemalloc.start()
    with Monitor(model, [TrainingHealth(every=20)], total_steps=60) as monitor:
        for _ in range(60):
            optimizer.step()
            monitor.step({"loss": 1.0})
        held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(
        f"watching {size / 4e6:.0f}M weights: holds {held / 1e6:.1f} MB, and {peak / 1e6:.1f} MB "
        f"at the peak, which is {peak / size:.2%} of them"
    )


def idle_step() -> None:
    recipe, steps = nano(), 60
    spans, total = timed_fit(recipe, geometry_suite(recipe.held_out, every=10**6), max_steps=steps)
    idle = sum(statistics.median(spans[f"on_train_batch_{end}"]) for end in ("start", "end"))
    step = (total - sum(map(sum, spans.values()))) / steps
    print(f"nothing due: {1e6 * idle:.0f} µs of a {1e3 * step:.0f} ms step, {idle / step:.2%}")


def budget(minutes: float) -> None:
    recipe = nano()
    suite = geometry_suite(recipe.held_out, every=Budget(0.03))
    options = {"max_steps": 100_000, "max_time": timedelta(minutes=minutes), "logger": True}
    spans, total = timed_fit(recipe, suite, clock=time.perf_counter, **options)
    spent, steps = sum(map(sum, spans.values())), suite[0].history.series("rankme/ADD1")[0]
    print(
        f"Budget(0.03): {spent:.1f} s of {total:.0f} s, which adds {spent / (total - spent):.2%} "
        f"to training, for {len(steps)} measurements in {steps[-1]} steps"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="*", default=[1500, 15_000])
    parser.add_argument("--minutes", type=float, default=10, help="under Budget; 0 skips it")
    options = parser.parse_args()
    for length in options.steps:
        by_default(length)
    watching_memory()
    idle_step()
    if options.minutes:
        budget(options.minutes)
