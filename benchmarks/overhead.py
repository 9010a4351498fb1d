"""What the suite adds to training: by default, on a step with nothing due, and under Budget."""

import argparse
import statistics
import time
from datetime import timedelta

from language_run import LanguageModel, loaders
from measuring import timed_fit

from geomcallbacks import Budget, geometry_suite
from geomrecipes.algorithmic import Algorithmic


def nano() -> Algorithmic:
    recipe = Algorithmic(style="terse", tasks=["ADD", "MOD", "SORT"])
    recipe.measures = list
    return recipe


def by_default(steps: int) -> None:
    suite, options = geometry_suite(), {"max_steps": steps, "limit_val_batches": 0, "logger": True}
    spans, total = timed_fit(LanguageModel(), suite, *loaders(), **options)
    spent, points = sum(map(sum, spans.values())), len(suite[0].history.series("rankme/val")[0])
    print(
        f"default, {steps} steps: {spent:.1f} s of {total:.1f} s, which adds "
        f"{spent / (total - spent):.1%} to training, for {points} measurements"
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
    idle_step()
    if options.minutes:
        budget(options.minutes)
