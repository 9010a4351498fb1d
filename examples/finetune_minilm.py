"""Fine-tune a sentence encoder with Hugging Face's Trainer, with the measures on.

    python examples/finetune_minilm.py [--lora | --layers N]

The task needs no download: to tell which package of Python's standard library a docstring is from.
"""

import argparse
import ast
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from geomcallbacks import PhaseDetector, geometry_suite
from geomcallbacks.integrations.transformers import GeometryCallback

PACKAGES = ("asyncio", "email", "importlib", "logging", "tkinter", "unittest")
PER_PACKAGE, TOKENS = 180, 32


def docstrings(package: str) -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_documented = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            if is_documented and (text := ast.get_docstring(node)):
                yield text


def read_examples(tokenizer: Any) -> list[dict[str, Any]]:
    rng, examples = random.Random(0), []
    for label, package in enumerate(PACKAGES):
        texts = sorted(set(docstrings(package)))
        for text in rng.sample(texts, min(PER_PACKAGE, len(texts))):
            examples.append({**tokenizer(text, truncation=True, max_length=TOKENS), "label": label})
    return rng.sample(examples, len(examples))


def accuracy(found: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a sentence encoder as a classifier.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--lora", action="store_true", help="train an adapter (needs peft)")
    parser.add_argument("--layers", type=int, help="train only the first N of the encoder's")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--every", type=int, default=15, help="steps between measurements")
    parser.add_argument("--out", default="runs/minilm")
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(PACKAGES)
    )
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))

    if options.layers:
        model.base_model.requires_grad_(False).encoder.layer[: options.layers].requires_grad_(True)

    examples = read_examples(tokenizer)
    split = len(examples) * 3 // 4
    arguments = transformers.TrainingArguments(
        options.out,
        max_steps=options.steps,
        learning_rate=2e-3 if options.lora else 1e-4,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        eval_strategy="epoch",
        report_to="tensorboard",
    )
    geometry = GeometryCallback([*geometry_suite(every=options.every), PhaseDetector(target=0.7)])
    transformers.Trainer(
        model,
        arguments,
        train_dataset=examples[:split],
        eval_dataset=examples[split:],
        processing_class=tokenizer,
        compute_metrics=accuracy,
        callbacks=[geometry],
    ).train()
    print(f"For the report: geomcallbacks report {geometry.history.path}")


if __name__ == "__main__":
    main()
