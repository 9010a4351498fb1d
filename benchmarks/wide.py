"""RankMe and α-ReQ of a wide layer, against planted singular values."""

import argparse
import time

import numpy as np
import torch
from scipy.fft import idct

from geomcallbacks.functional import alpha_req, rankme
from geomcallbacks.functional.spectrum import Spectrum, SpectrumAccumulator

SPECTRA = {
    "power law, α = 1": lambda ranks: ranks**-0.5,
    "power law, α = 2.5": lambda ranks: ranks**-1.25,
    "nearly flat": lambda ranks: 1.05 - ranks / ranks[-1],
    "rank 3 over noise": lambda ranks: np.where(ranks <= 3, 1, 1e-4),
    "rank 400": lambda ranks: (ranks <= 400) * 1.0,
    "rank 600 over noise": lambda ranks: np.where(ranks <= 600, 1, 1e-3),
    "rank 1,000": lambda ranks: (ranks <= 1000) * 1.0,
}


def planted(rows: int, values: np.ndarray) -> torch.Tensor:
    """Its columns sum to zero, so that centring leaves the singular values as they are."""
    random, matrix = np.random.default_rng(0), np.zeros((rows, len(values)), np.float32)
    matrix[1 + random.permutation(rows - 1)[: len(values)], random.permutation(len(values))] = (
        values
    )
    matrix = idct(idct(matrix, axis=0, norm="ortho"), axis=1, norm="ortho")
    return torch.from_numpy(matrix)


def compare(name: str, rows: int, columns: int) -> None:
    values = SPECTRA[name](np.arange(1.0, columns + 1))
    accumulator, matrix = SpectrumAccumulator(), planted(rows, values)
    began = time.process_time()
    for part in matrix.split(1024):
        accumulator.add(part)
    plain, centered = accumulator.spectrum(False), accumulator.spectrum(True)
    seconds = time.process_time() - began
    true = [Spectrum(torch.from_numpy(values), rows, columns, c, 0) for c in (False, True)]
    singular = rankme(plain) / rankme(true[0]) - 1
    covariance = rankme(centered, "covariance") / rankme(true[1], "covariance") - 1
    alpha = alpha_req(centered) - alpha_req(true[1])
    errors = f"RankMe {singular:+.2%}, covariance {covariance:+.2%}, α {alpha:+.4f}"
    print(f"{name}: {seconds:.1f} s, {errors}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[10_240, 8192])
    shape = parser.parse_args().shape
    for spectrum in SPECTRA:
        compare(spectrum, *shape)
