"""The suite's values under bf16 autocast against those in float32, on pretrained models.

python benchmarks/precision.py TEXT_FILE [MODEL ...]
"""

import argparse
import contextlib
import io
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from geomcallbacks import HeldOut, LayerwiseCollapse, RankMe, TaskAccuracy
from geomcallbacks.engine.adapter import ANALYSIS, StepInfo
from geomcallbacks.engine.engine import Engine
from geomcallbacks.model import Host

MODELS = (
    "distilbert/distilgpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai-community/gpt2",
)
EXAMPLES, LENGTH = 256, 8
COMPARED = ("rankme_layers/", "rankme_covariance/", "alpha_req/", "heldout_loss/")


class MixedHost(Host):
    def half_precision(self) -> torch.dtype:
        return torch.bfloat16


def values(host: Host, batch: dict[str, torch.Tensor]) -> dict[str, float]:
    held_out = HeldOut(batch, batch_size=32)
    measures = [
        RankMe(held_out),
        LayerwiseCollapse(held_out),
        TaskAccuracy(held_out, required=False),
    ]
    engine = Engine(host, measures, ANALYSIS)
    with contextlib.redirect_stdout(io.StringIO()):
        engine.open(StepInfo(0))
    engine.measure_all(StepInfo(0), first=True)
    found = engine.history.entries[-1].values
    return {key: value for key, value in found.items() if key.startswith(COMPARED) and value}


def compare(name: str, text: str) -> None:
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    batch = {"input_ids": ids[0, 1 : 1 + EXAMPLES * LENGTH].view(EXAMPLES, LENGTH)}
    if is_causal := "gpt" in name:
        batch["labels"] = batch["input_ids"]
    model = (AutoModelForCausalLM if is_causal else AutoModel).from_pretrained(name)
    exact, rough = values(Host(model), batch), values(MixedHost(model), batch)
    layers = [key for key in exact if key.startswith(COMPARED[0])]
    repeated = sum(rough[key] == exact[key] for key in layers)
    print(f"{name}: {repeated} of {len(layers)} layers were repeated in float32")
    for metric in COMPARED:
        if errors := [abs(rough[key] / exact[key] - 1) for key in exact if key.startswith(metric)]:
            print(f"  {metric[:-1]:18} differs by at most {max(errors):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parser.parse_args()
    for model_name in options.models:
        compare(model_name, options.text.read_text("utf-8")[:100_000])
