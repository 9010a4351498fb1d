"""The other libraries' ways to the same numbers. Each imports its library, which may be missing."""

import torch
from gpu_models import Case
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

DERIVATIVE_EXAMPLES, DERIVATIVE_BATCH, CHAINS, DRAWS = 8, 4, 2, 30


def _on_device(case: Case, count: int, size: int | None = None) -> list[dict[str, Tensor]]:
    device = case.module.device
    return [{k: x.to(device) for k, x in batch.items()} for batch in case.batches(count, size)]


def _loss(module, batch) -> Tensor:
    return module(**batch).loss


@torch.no_grad()
def _features(case: Case) -> tuple[Tensor, Tensor]:
    """The last layer, with a row and a label for each example."""
    rows, labels = [], case.examples["labels"]
    with torch.autocast(case.module.device.type, torch.bfloat16):
        for batch in _on_device(case, len(labels)):
            states = case.module(**batch, output_hidden_states=True).hidden_states[-1].float()
            rows.append(states.mean((2, 3)) if states.ndim == 4 else states[:, -2].clone())
    return torch.cat(rows), labels if labels.ndim == 1 else labels[:, -1]


def reptrix_rankme(case: Case) -> None:
    from reptrix import rankme

    rankme.get_rankme(_features(case)[0].cpu())


def sklearn_probe(case: Case) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import scale

    rows, labels = _features(case)
    LogisticRegression(max_iter=1000).fit(scale(rows.cpu().double()), labels)


def eigenthings_hessian(case: Case) -> None:
    from hessian_eigenthings import HessianOperator, lanczos

    batches = _on_device(case, DERIVATIVE_EXAMPLES, DERIVATIVE_BATCH)
    with sdpa_kernel(SDPBackend.MATH):
        lanczos(HessianOperator(case.module.float(), batches, _loss), k=5, max_iter=20, which="LA")


def devinterp_llc(case: Case) -> None:
    from devinterp.slt.sampler import estimate_learning_coeff_with_summary

    batches = case.batches(DERIVATIVE_EXAMPLES, 1)
    examples = [{name: x[0].clone() for name, x in batch.items()} for batch in batches]
    estimate_learning_coeff_with_summary(
        case.module.net.float(),
        DataLoader(examples, DERIVATIVE_BATCH),
        callbacks=[],
        evaluate=_loss,
        optimizer_kwargs={"lr": 1e-6, "nbeta": 4, "localization": 100},
        num_chains=CHAINS,
        num_draws=DRAWS + DRAWS // 2,
        device=case.module.device,
        verbose=False,
    )


PEERS = {
    "reptrix, RankMe": reptrix_rankme,
    "scikit-learn, one probe": sklearn_probe,
    "hessian-eigenthings, top 5": eigenthings_hessian,
    "devinterp, LLC": devinterp_llc,
}
