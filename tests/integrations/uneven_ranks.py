"""Two ranks, of which one works long after the other is done, or has less memory."""

import datetime
import json
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from kit import blobs
from torch import nn

import geomcallbacks as g

TIMEOUT = 1.5  # seconds


class Uneven(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(8, 3)
        self.room, self.pauses = mock.Mock(return_value=99), mock.Mock(return_value=0)

    def forward(self, x):
        time.sleep(self.pauses())
        if len(x) > self.room():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


class Slow(g.BaseMeasure):
    titles = {"one": "one"}  # noqa: RUF012

    def compute(self, shared):
        time.sleep(1.5 * TIMEOUT * (shared.step == 1 and shared.group.name == "a"))
        yield "one", 1


def main(rank):
    dist.init_process_group("gloo", f"file://{Path('store').resolve()}", world_size=2, rank=rank)
    net, data = Uneven(), g.HeldOut(groups={"a": blobs(64), "b": blobs(64, 1)})
    llc = g.LLC(g.HeldOut(blobs(8)), chains=1, draws=4, step_size=1e-4, every=[1])
    net.room.return_value = 40 if rank else 99  # setup tries a batch of twice the size
    monitor = g.Monitor(net, [llc, g.TaskAccuracy(data, every=1), Slow(data, every=1)])
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=TIMEOUT))
    if not rank:
        net.pauses.side_effect = [1.5 * TIMEOUT, *[0] * 999]  # in the one chain
    monitor.step()
    net.room.return_value = 8 if rank else 99
    monitor.step()
    found = {key: monitor.history.series(key) for key in ("llc/val", "one/b", "heldout_loss/b")}
    Path(f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
