"""Every callback with arguments of its own. Run this file with a release to store its pickle."""

import torch
from kit import blobs, fit
from releases.programs import count_batches, is_right

import geomcallbacks as g


def callbacks():
    held_out = g.HeldOut(groups={"a": blobs(24, 1)[:], "b": blobs(24, 2)[:]}, batch_size=8)
    return [
        g.RankMe(held_out, every=g.LogSpaced(2), name="centred", spectrum="covariance"),
        g.RankMe(held_out, every=2, layer="net.1"),
        g.LayerwiseCollapse(held_out, every=g.Budget(0.5)),
        g.TaskAccuracy(held_out, every=[0, 2]),
        g.LinearProbe(held_out, every=4),
        g.SubspacePGA(held_out, every=g.Epochs(1), k=1, subspaces=4, layers="*4.input"),
        g.HessianSpectrum(held_out, k=1, density_probes=0, every=4),
        g.LLC(held_out, chains=2, draws=8, every=4),
        g.GradientRank(held_out, every=4),
        g.EventFactorization(held_out, events={"right": is_right}, every=4),
        g.Measure(held_out, function=count_batches, metrics="batches", every=4),
        g.PhaseDetector(threshold=0.3, patience=2, horizon=12, stop_on="stalled"),
        g.FreezeLayers("net.0", start=2),
    ]


if __name__ == "__main__":
    fit(used := callbacks(), max_steps=4)
    torch.save({"fresh": callbacks(), "used": used}, "callbacks.pt")
