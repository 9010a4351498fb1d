"""Datasets that open their store on first use. Spawned workers import this, so it is light."""

import numpy as np
import torch
from torch.utils.data import Dataset

ROWS = 512


def table():
    rows = np.random.default_rng(0).normal(size=(ROWS, 8)).astype(np.float32)
    return np.column_stack([rows, rows[:, :3].argmax(1), np.arange(ROWS)]).astype(np.float32)


class Lazy(Dataset):
    handle = None

    def __init__(self, path):
        self.path = str(path)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = self.open()
        row = torch.from_numpy(self.read(index).copy())
        assert row[9] == index, "a wrong row"
        return row[:8] + 0.1 * torch.randn(8), row[8].long()


class Raw(Lazy):
    def write(self):
        table().tofile(self.path)

    def open(self):
        return open(self.path, "rb")  # noqa: PTH123

    def read(self, index):
        self.handle.seek(index * 40)
        return np.frombuffer(self.handle.read(40), np.float32)


class Hdf5(Lazy):
    def write(self):
        import h5py

        with h5py.File(self.path, "w") as file:
            file.create_dataset("rows", data=table(), chunks=(8, 10), compression="gzip")

    def open(self):
        import h5py

        return h5py.File(self.path)

    def read(self, index):
        return self.handle["rows"][index]


class Lmdb(Lazy):
    def write(self):
        import lmdb

        with lmdb.open(self.path) as store, store.begin(write=True) as transaction:
            for index, row in enumerate(table()):
                transaction.put(b"%d" % index, row.tobytes())

    def open(self):
        import lmdb

        return lmdb.open(self.path, readonly=True)

    def read(self, index):
        with self.handle.begin() as transaction:
            return np.frombuffer(transaction.get(b"%d" % index), np.float32)
