"""The built wheel holds everything, and works away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PACKAGES = {
    "geomcallbacks": "geomcallbacks",
    "recipes": "geomrecipes",
    "configs": "geomrecipes/configs",
}


def test_the_wheel_is_complete_and_trains(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in PACKAGES:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in PACKAGES.items()
        for path in (source / folder).rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
        wheel.extractall(site)

    code = (
        "import sys, geomcallbacks.cli, geomrecipes.configs;"
        "assert all('site/' in m.__file__ for m in (geomcallbacks, geomrecipes.configs));"
        "sys.exit(geomcallbacks.cli.main(sys.argv[1:]))"
    )
    arguments = ["train", "algorithmic/quick", "--trainer.max_steps=2", "--model.tasks=[ADD1]"]
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=site, check=True)
    assert (site / "runs/algorithmic-quick/report.html").exists()
