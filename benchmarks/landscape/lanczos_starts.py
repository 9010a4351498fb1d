"""Would a warm start or a block method find nano's top five eigenvalues with fewer products?

python benchmarks/landscape/lanczos_starts.py
"""

import torch
from nano import nano
from once import timed
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from geomcallbacks.functional import hessian_spectrum

K, ACCURACY = 5, 1e-3


def linearised(steps):
    """The gradient after this much training, and a product for one vector or several rows."""
    net, (tokens, targets) = nano(32, steps)
    weights = list(net.parameters())
    with sdpa_kernel(SDPBackend.MATH):
        loss = cross_entropy(net(tokens).flatten(0, 1), targets.flatten())
    parts = torch.autograd.grad(loss, weights, create_graph=True)
    gradient = torch.cat([part.flatten() for part in parts])

    def product(v):
        found = torch.autograd.grad(gradient, weights, v, True, is_grads_batched=v.ndim == 2)
        return torch.cat([part.flatten(v.ndim - 1) for part in found], -1)

    return gradient.detach(), product


def top(product, like):
    return hessian_spectrum(product, like, k=K, smallest=False, trace_probes=0, density_probes=0)


def products_needed(product, starts, exact):
    """Block Krylov iteration, stopped by the true eigenvalues."""
    basis, images, waiting = [], [], list(starts)
    while True:
        vector = waiting.pop(0)
        for known in basis * 2:
            vector = vector - (known @ vector) * known
        basis.append(vector / vector.norm())
        images.append(product(basis[-1]))
        waiting.append(images[-1])
        values = torch.linalg.eigvalsh(torch.stack(basis) @ torch.stack(images).T).flip(0)
        if len(values) >= K and ((values[:K] / exact - 1).abs() < ACCURACY).all():
            return len(basis)


def main():
    torch.set_num_threads(1)
    gradient, earlier_product = linearised(200)
    earlier = top(earlier_product, gradient).vectors
    gradient, product = linearised(300)
    exact, random = torch.tensor(top(product, gradient).top), torch.randn(4, len(gradient))
    for name, starts in {
        "random": random[:1],
        "gradient": [gradient],
        "eigenvectors of 100 steps earlier": [earlier.sum(0)],
        "block of 2": random[:2],
    }.items():
        print(f"{name:34} {products_needed(product, starts, exact)} products")
    pairs = [(timed(product, random[0])[1], timed(product, random)[1] / 4) for _ in range(3)]
    single, batched = torch.tensor(pairs).median(0).values.tolist()
    print(
        f"A product takes {single * 1e3:.0f} ms alone, and {batched * 1e3:.0f} ms in a batch of 4"
    )


if __name__ == "__main__":
    main()
