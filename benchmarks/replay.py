"""How the time and memory of ``replay`` grow with a log's rows, groups and columns."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

# Importing the package is left out of the time, so that it hides no growth.
_TIMED = """
import sys, time
from geomcallbacks.cli import main, replay
began = time.process_time()
assert main(sys.argv[1:]) == 0
print(time.process_time() - began, file=sys.stderr)
"""
CASES = {
    "rows": [(100_000, 1, 0), (1_000_000, 1, 0)],
    "groups": [(100, 30, 0), (100, 300, 0)],
    "columns": [(300, 1, 500), (300, 1, 5000)],
}


def write(path: Path, steps: int, groups: int, columns: int) -> None:
    rng, further = np.random.default_rng(0), "".join(f",m{n}" for n in range(columns))
    with path.open("w") as file:
        file.write(f"step,task,train_loss,val_acc,rankme,lr{further}\n")
        for step in range(steps):
            share, noise = step / steps, rng.random()
            cells = f"{2 - share + noise / 9:.4f},{0.4 * share:.4f},{20 + noise:.3f},0.001"
            file.writelines(f"{step},t{n},{cells}{',0.5' * columns}\n" for n in range(groups))


def replayed(path: Path, horizon: int) -> tuple[float, float]:
    """The CPU seconds and the peak memory in MB."""
    command = [sys.executable, "-c", _TIMED, "replay", str(path), "--horizon", str(horizon)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    seconds = float(process.stderr.read())
    return seconds, os.wait4(process.pid, 0)[2].ru_maxrss / 1e3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, sizes in CASES.items():
            found = []
            for size in sizes:
                write(path := Path(folder, "log.csv"), *size)
                found.append(replayed(path, 2 * size[0]))
            (before, _), (after, memory) = found
            print(f"Ten times the {name}: {before:.1f} s, then {after:.1f} s", end=" ")
            print(f"({after / before:.1f} times) and {memory:.0f} MB", flush=True)
