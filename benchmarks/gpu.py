"""What one measurement costs, in training steps and peak memory, beside the other libraries.

    python benchmarks/gpu.py [gpt2] [resnet] [llama] [--only RankMe LLC] [--small]

Without a GPU the models are tiny, and memory isn't measured. For the other libraries' rows, run
it with .venv-peers/bin/python, which benchmarks/landscape/peers.py sets up.
"""

import argparse
import contextlib
import gc
import io
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from gpu_models import MODELS, Case
from gpu_peers import CHAINS, DERIVATIVE_BATCH, DERIVATIVE_EXAMPLES, DRAWS, PEERS
from measuring import timed_fit
from torch.utils.data import DataLoader

import geomcallbacks as g

CUDA = torch.cuda.is_available()
WARM_UP, STEPS = 4, 12
ON_ACTIVATIONS = {
    "geometry_suite": g.geometry_suite,
    "RankMe": g.RankMe,
    "LayerwiseCollapse": g.LayerwiseCollapse,
    "TaskAccuracy": g.TaskAccuracy,
    "LinearProbe": g.LinearProbe,
    "KNNProbe": g.KNNProbe,
    "SubspacePGA": g.SubspacePGA,
    "AttentionPatterns": g.AttentionPatterns,
}
ON_DERIVATIVES = {
    "HessianSpectrum": partial(g.HessianSpectrum, smallest=False, trace_probes=0, density_probes=0),
    "LLC": partial(g.LLC, chains=CHAINS, draws=DRAWS),
    "GradientRank": g.GradientRank,
}


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def train(case: Case, callbacks: list, steps: int) -> tuple[float, float]:
    """The seconds of a training step after the warm-up, and of the measurement at the last."""
    starts = []
    case.module.on_train_batch_start = lambda *_: starts.append(now())
    data = DataLoader(case.batches(case.batch_size) * steps, None, pin_memory=CUDA)
    options = {"max_steps": steps, "precision": case.precision, "devices": 1}
    spans, _ = timed_fit(case.module, callbacks, data, clock=now, **options)
    timed = starts[WARM_UP:] or starts
    return (timed[-1] - timed[0]) / max(1, len(timed) - 1), spans["on_train_batch_end"][-1]


def ours(name: str, case: Case) -> float:
    if name in ON_DERIVATIVES:
        held_out = g.HeldOut(case.examples, size=DERIVATIVE_EXAMPLES, batch_size=DERIVATIVE_BATCH)
    else:
        held_out = g.HeldOut(case.examples, batch_size=case.batch_size)
    made = (ON_ACTIVATIONS | ON_DERIVATIVES)[name](held_out, every=1, strict=True)
    return train(case, made if isinstance(made, list) else [made], 1)[1]


def theirs(name: str, case: Case) -> float:
    case.module.to("cuda" if CUDA else "cpu").eval()
    for _ in range(2):  # like ours, it is timed the second time
        began = now()
        PEERS[name](case)
    return now() - began


def attempt(work: Callable[[Case], float], make: Callable[[], Case]) -> tuple[float | None, str]:
    """The seconds, with the peak memory or else the reason for having none."""
    gc.collect()
    if CUDA:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            seconds = work(make())
    except Exception as error:  # such as a missing library, or attention in a ResNet
        return None, f"{type(error).__name__}: {str(error).splitlines()[0][:70]}"
    return seconds, f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if CUDA else ""


def compare(make: Callable[[], Case], only: list[str] | None) -> None:
    step, memory = attempt(lambda case: train(case, [], STEPS)[0], make)
    if step is None:
        raise SystemExit(f"Training failed: {memory}")
    print("| What | Seconds | Training steps | Peak memory |\n|---|---|---|---|")
    print(f"| A training step | {step:.3f} | 1 | {memory} |")
    for name in (*ON_ACTIVATIONS, *ON_DERIVATIVES, *PEERS):
        if only is None or name.partition(",")[0] in only:
            seconds, memory = attempt(partial(theirs if name in PEERS else ours, name), make)
            cost = "- | -" if seconds is None else f"{seconds:.3f} | {seconds / step:.1f}"
            print(f"| {name} | {cost} | {memory} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; default: all")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="callbacks or libraries")
    parser.add_argument("--small", action="store_true", default=not CUDA, help="tiny models")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}")
    warnings.simplefilter("ignore")
    machine = torch.cuda.get_device_name() if CUDA else "the CPU"
    for model in options.models or MODELS:
        print(f"\n{model}{', tiny' * options.small}, on {machine}\n")
        compare(partial(MODELS[model], options.small), options.only)
