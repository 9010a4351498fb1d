"""Runs scripts in processes of their own, without importing the libraries again for each."""

import gc
import multiprocessing
import os
import runpy
import socket
import sys
from pathlib import Path

import pytest

IN_PROCESSES = pytest.mark.xdist_group("processes")
"""Keeps such tests on one worker, so that they share one server."""

# The server has only imported these. Unlike a fork of pytest, it has nothing of earlier tests.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "lightning.pytorch",
        "pytorch_lightning",
        "pandas",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "transformers.trainer",
    ]
)
_TIMEOUT = 500  # seconds


def run_script(module, *arguments, folder=".", environments=({},)):
    """Does what ``python -m`` does, at once in a process for each environment. All must succeed."""
    shared, folder = os.environ | _loopback(), Path(folder).absolute()
    processes = [
        _SERVER.Process(target=_run, args=(module, arguments, folder, shared | own))
        for own in environments
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(_TIMEOUT)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()


def _loopback():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": interface}


def _run(module, arguments, folder, environment):
    gc.freeze()  # as in conftest.py
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
