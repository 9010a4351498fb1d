"""Probing twelve layers, against scikit-learn, at successive moments of a real training."""

import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from geomcallbacks.functional.probes.linear import Probe, probe_scores, usual_l2

LAYERS, FITTED, SCORED = 12, 1433, 615


def moments(width: int, seed: int) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Every 20 steps, a residual network's layers on 2,048 noisy digits, and the labels."""
    torch.manual_seed(seed)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    rows = torch.cat([torch.randint(900, 1500, (FITTED,)), torch.randint(1500, len(x), (SCORED,))])
    inputs, labels = x[rows] + 0.3 * torch.randn(len(rows), 64), y[rows]
    first, last = nn.Linear(64, width), nn.Linear(width, 10)
    blocks = [
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        for _ in range(LAYERS)
    ]

    def layers(batch: Tensor) -> list[Tensor]:
        states = [first(batch)]
        for block in blocks:
            states.append(states[-1] + block(states[-1]))
        return states[1:]

    optimizer = torch.optim.Adam(nn.ModuleList([first, *blocks, last]).parameters(), 3e-4)
    for step in range(101):
        if step % 20 == 0:
            with torch.no_grad():
                found = layers(inputs)
            yield found, labels
        batch = torch.randint(900, (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(last(layers(x[batch])[-1]), y[batch]).backward()
        optimizer.step()


def peer_score(peer: LogisticRegression, z: Tensor, labels: Tensor) -> float:
    scaler, rows = StandardScaler(), z.numpy()
    peer.fit(scaler.fit_transform(rows[:FITTED]), labels[:FITTED].numpy())
    return peer.score(scaler.transform(rows[FITTED:]), labels[FITTED:].numpy())


def compare(width: int, seed: int) -> None:
    l2, seconds, scores = usual_l2(width), defaultdict(list), defaultdict(list)
    peers = [LogisticRegression(C=1 / l2, max_iter=1000, warm_start=True) for _ in range(LAYERS)]
    exact = LogisticRegression(C=1 / l2, max_iter=10_000, tol=1e-8, warm_start=True)
    for layers, labels in moments(width, seed):
        began = time.process_time()
        probes = [Probe(z[:FITTED], z[FITTED:], labels[:FITTED], l2) for z in layers]
        scores["ours"] += probe_scores(probes, labels[FITTED:])
        seconds["ours"].append(time.process_time() - began)
        began = time.process_time()
        scores["peer"] += [peer_score(*pair, labels) for pair in zip(peers, layers, strict=True)]
        seconds["peer"].append(time.process_time() - began)
        scores["exact"] += [peer_score(exact, z.double(), labels) for z in layers]
    ours, peer = (np.mean(seconds[name][1:]) for name in ("ours", "peer"))  # the first is cold
    print(f"width {width}: {ours:.3f} s, scikit-learn warm {peer:.3f} s, {peer / ours:.1f} × ours")
    for a, b in (("ours", "peer"), ("ours", "exact"), ("peer", "exact")):
        print(f"  {a} and {b} are within {np.abs(np.subtract(scores[a], scores[b])).max():.4f}")


if __name__ == "__main__":
    for width in (128, 768):
        compare(width, seed=1)
