"""Subspace PGA as its definition reads, in NumPy and SciPy."""

import numpy as np
from scipy.linalg import svd
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr


def prepared(hidden, removed):
    states = np.asarray(hidden, dtype=float)
    states = states - states.mean(0)
    axes = svd(states, full_matrices=False)[2]
    return states - states @ axes[:removed].T @ axes[:removed], axes[0]


def readout_basis(unembedding, k):
    return svd(np.asarray(unembedding, dtype=float), full_matrices=False)[2][:k].T


def rank_correlation(rows, other_rows):
    return spearmanr(pdist(rows, "cosine"), pdist(other_rows, "cosine")).statistic


def reference(hidden, unembedding, subspaces, removed=1):
    subspaces = np.asarray(subspaces, dtype=float)
    states, top = prepared(hidden, removed)
    basis = readout_basis(unembedding, subspaces.shape[2])
    own, *null = (rank_correlation(states, states @ each) for each in (basis, *subspaces))
    return {
        "z": (own - np.mean(null)) / np.std(null, ddof=1),
        "readout": own,
        "null_mean": np.mean(null),
        "null_std": np.std(null, ddof=1),
        "top_in_readout": np.sum((top @ basis) ** 2),
    }
