"""Time and peak memory of one landscape measurement of distilgpt2, each in its own process.

    python benchmarks/landscape/distilgpt2.py [hessian] [llc] [gradients] [--lora]

It downloads the model. The text is Python's own documentation, which comes with the interpreter.
"""

import argparse
import resource
import subprocess
import sys
from pydoc_data.topics import topics

import torch
from once import measure_once, timed
from transformers import AutoModelForCausalLM, AutoTokenizer

from geomcallbacks import LLC, GradientRank, HeldOut, HessianSpectrum

MODEL, EXAMPLES, TOKENS = "distilbert/distilgpt2", 4, 16
CALLBACKS = {
    "hessian": lambda data: HessianSpectrum(
        data, k=1, smallest=False, trace_probes=2, density_probes=0, tolerance=0.02
    ),
    "llc": lambda data: LLC(data, step_size=1e-5, chains=1, burn_in=2, draws=4),
    "gradients": GradientRank,
}


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def run(name, lora):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    if lora:
        import peft

        adapter = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(model, adapter)
    text = " ".join(topics["objects"].split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    tokens = tokens[0, : EXAMPLES * TOKENS].view(EXAMPLES, TOKENS)
    with torch.no_grad():
        model(tokens[:1])  # reads the weights into memory
    before = peak_gib()
    batch_size = 1 if name == "gradients" else EXAMPLES
    data = HeldOut({"input_ids": tokens, "labels": tokens}, batch_size=batch_size)
    found, seconds = timed(measure_once, model, CALLBACKS[name](data))
    print(f"{name}: {seconds:.0f} s, peak {peak_gib():.1f} GiB ({before:.1f} before measuring)")
    for key, value in found.items():
        if isinstance(value, float):
            print(f"  {key} {value:.4g}  {value.note or ''}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CALLBACKS)}; default: all")
    parser.add_argument("--lora", action="store_true", help="measure a rank-8 adapter alone")
    options = parser.parse_args()
    if len(options.names) == 1:
        run(options.names[0], options.lora)
    else:
        for name in options.names or CALLBACKS:
            subprocess.run([sys.executable, __file__, name, *["--lora"] * options.lora], check=True)
