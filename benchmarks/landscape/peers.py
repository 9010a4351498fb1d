"""Install the peers in a virtualenv of their own, and time them beside geomcallbacks.

    python benchmarks/landscape/peers.py [hessian] [llc] [nano_llc]

The virtualenv sees this one's packages, so both sides run on the same PyTorch, on one thread.
"""

import argparse
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parents[1] / ".venv-peers"
COMPARISONS = ("hessian", "llc", "nano_llc")
# Without their dependencies: some ask for torchvision, which would replace PyTorch.
PEERS = [
    "backpack-for-pytorch==1.7.1",
    "curvlinops-for-pytorch==3.0.1",
    "devinterp==1.3.2",
    "hessian-eigenthings==1.0.0a5",
    "pyhessian==0.1",
    "reptrix==0.1.0",
    "unfoldNd",
]
THEIR_DEPENDENCIES = [
    "cloudpickle",
    "einconv",
    "einops",
    "importlib-metadata",
    "linear_operator",
    "opt-einsum",
    "scikit-learn",
]


def install() -> Path:
    paths = sysconfig.get_paths(vars={"base": FOLDER, "platbase": FOLDER})
    python = Path(paths["scripts"], "python")
    if not FOLDER.exists():
        venv.create(FOLDER, with_pip=True, symlinks=os.name != "nt")
    link = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    Path(paths["purelib"], "project.pth").write_text(link)
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *THEIR_DEPENDENCIES], check=True)
    subprocess.run([*pip, "--no-deps", *PEERS], check=True)
    return python


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(COMPARISONS)}; default: all")
    names = parser.parse_args().names or COMPARISONS
    if unknown := set(names) - set(COMPARISONS):
        parser.error(f"there is no comparison {unknown.pop()!r}")
    python = install()
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    for name in names:
        subprocess.run([python, HERE / f"peers_{name}.py"], check=True, env=one_thread)
