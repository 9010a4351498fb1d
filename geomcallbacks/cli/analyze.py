"""``geomcallbacks analyze``: the callbacks, over finished models."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger

import geomcallbacks
from geomcallbacks.analysis.diagnostics import SETS
from geomcallbacks.analysis.experiment import Experiment, load_experiment
from geomcallbacks.analysis.language_data import LanguageData
from geomcallbacks.analysis.loading import DTYPES, Loader
from geomcallbacks.analysis.pretrained import Pretrained
from geomcallbacks.analysis.running import run_series
from geomcallbacks.analysis.series import SeriesEntry, expand, find_series
from geomcallbacks.analysis.tables import describe_results
from geomcallbacks.console import Console
from geomcallbacks.errors import SetupError
from geomcallbacks.measures.base import BaseMeasure
from geomcallbacks.measures.rankme import RankMe
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.phase_detector import PhaseDetector

_MEASURES = {
    "rankme": "RankMe",
    "layers": "LayerwiseCollapse",
    "accuracy": "TaskAccuracy",
    "probe": "LinearProbe",
    "pga": "SubspacePGA",
    "attention": "AttentionPatterns",
    "llc": "LLC",
    "hessian": "HessianSpectrum",
    "gradients": "GradientRank",
}
_DEFAULT_MEASURES = list(_MEASURES)[:5]
# With about as many columns as rows, a weak penalty overfits, and takes minutes a layer to do so.
_NEXT_TOKEN_PROBE = {"max_classes": 20, "l2": 100.0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a .ckpt file, a Hugging Face folder, a folder that holds either, "
        "or a name on the hub (NAME or NAME@REVISION)",
    )
    add("--revisions", nargs="+", metavar="NAME", help="of a name on the hub; globs work")
    add("--steps", nargs="+", type=_at_least(0), metavar="N", help="one for each model")
    add("--out", metavar="DIR", help="a second call resumes there (default: under analyses/)")
    add("--device", default="auto", help="default: a GPU if there is one")
    add("--precision", choices=DTYPES, help="default: the config's, else 32-true")
    add("--trust-code", action="store_true", help="run code that comes with a model or checkpoint")

    add = parser.add_argument_group("what to measure").add_argument
    add(
        "--measures",
        nargs="+",
        choices=_MEASURES,
        metavar="NAME",
        help=f"of {', '.join(_MEASURES)} (default: the first five); "
        "they add to a config's callbacks",
    )
    add("--layers", nargs="+", metavar="NAME", help="names or globs (default: the blocks)")
    add("--k", type=_at_least(1), help="the size of PGA's subspaces (default: 100 if valid)")
    add(
        "--remove-components",
        nargs="+",
        type=_at_least(0),
        default=[1, 10],
        metavar="C",
        help="one PGA for each; later ones get the prefix c<C>/ (default: 1 10)",
    )
    add("--agreement", action="store_true", help="compare distances with the model before")

    add = parser.add_argument_group("data for a language model").add_argument
    add(
        "--data",
        nargs="+",
        metavar="FILE",
        help=f"text with a passage on each line, .jsonl of prompt, answer and group, "
        f"or of the bundled sets {', '.join(SETS)} (default: all four)",
    )
    add("--size", type=_at_least(1), default=400, help="examples for each group (default: 400)")
    add("--tokens", type=_at_least(2), default=32, help="of each passage (default: 32)")
    add("--separator", default=" ", help="joins prompt and answer (default: a space)")
    add("--tokenizer", metavar="NAME", help="a folder or hub name (default: the model's own)")
    add("--padding", choices=("right", "left"), default="right", help="default: right")
    add("--batch-size", type=_at_least(1), default=16, help="default: 16")
    add("--seed", type=_at_least(0), default=0, help="of the sample and the null (default: 0)")

    add = parser.add_argument_group("Lightning checkpoints").add_argument
    add("--config", type=Path, metavar="FILE", help="the run's LightningCLI config.yaml")
    add("--model-class", metavar="PATH", help="if the config doesn't name it")
    add("--data-class", metavar="PATH", help="if the config doesn't name it")
    parser.set_defaults(overrides=[])
    parser.epilog = "With --config, other arguments override it, such as --data.root /data."


def run(options: argparse.Namespace) -> None:
    if options.overrides and not options.config:
        raise SetupError(f"unrecognized arguments: {' '.join(options.overrides)}")
    console, series = Console(), _series(options)
    experiment = _experiment(options, series)
    data = _language_data(options) if options.data or not experiment else None
    callbacks = _callbacks(options, series, experiment, data)
    if data:
        console.say(data.describe())
    loader = Loader(
        (lambda: experiment.module) if experiment else None,
        experiment.datamodule if experiment else None,
        options.device,
        options.precision or (experiment.precision if experiment else "32-true"),
        options.trust_code,
    )
    out = options.out or _default_folder(options.models[0], options.data or [])
    logger = TensorBoardLogger(out, "", "", default_hp_metric=False)
    try:
        history = run_series(series, callbacks, loader, out, logger)
    finally:
        logger.finalize("finished")
    console.say(describe_results(history, series))
    console.say(f"\nThe history and report.html are in {out}.")


def _series(options: argparse.Namespace) -> list[SeriesEntry]:
    if options.steps is None:
        return find_series(options.models, options.revisions, options.trust_code)
    sources = [source for model in options.models for source in expand(model, options.revisions)]
    if not len(sources) == len(options.steps) == len(set(options.steps)):
        raise SetupError(f"--steps needs {len(sources)} different numbers, one for each model.")
    return sorted(map(SeriesEntry, options.steps, sources), key=lambda entry: entry.step)


def _experiment(options: argparse.Namespace, series: Sequence[SeriesEntry]) -> Experiment | None:
    files = [entry for entry in series if isinstance(entry.source, Path)]
    if files and not options.config:
        raise SetupError(
            f"{files[0].name} holds weights but not the model. Add the run's --config config.yaml, "
            "or call analyze(..., module=MyModule) in Python."
        )
    if not options.config:
        return None
    if len(files) < len(series):
        raise SetupError("--config is for Lightning checkpoints. Leave it out for other models.")
    sys.path.append(str(Path.cwd()))  # where the training script found its own modules
    return load_experiment(
        options.config, options.model_class, options.data_class, options.overrides
    )


def _language_data(options: argparse.Namespace) -> LanguageData:
    names = ("size", "tokens", "batch_size", "separator", "padding", "seed")
    return LanguageData(options.data or list(SETS), *(getattr(options, name) for name in names))


def _callbacks(
    options: argparse.Namespace,
    series: Sequence[SeriesEntry],
    experiment: Experiment | None,
    data: LanguageData | None,
) -> list[Any]:
    """Returns the config's callbacks, unless other data is given, and those of the options."""
    callbacks: list[Any] = list(experiment.callbacks) if experiment and not data else []
    own = [each for each in callbacks if isinstance(each, BaseMeasure)]
    if data:
        models = [each.source for each in series if isinstance(each.source, Pretrained)]
        held_out = data.held_out(models, options.tokenizer, options.trust_code)
    else:
        held_out = (own and own[0].held_out) or HeldOut(size=options.size, seed=options.seed)
    for name in dict.fromkeys(options.measures or ([] if own else _DEFAULT_MEASURES)):
        kind = getattr(geomcallbacks, _MEASURES[name])
        if kind not in map(type, own):
            required = options.measures is not None
            variants = _arguments(name, options, data)
            callbacks += [kind(held_out, required=required, **each) for each in variants]
    kinds = set(map(type, callbacks))
    if series[0].in_training and RankMe in kinds and PhaseDetector not in kinds:
        callbacks.append(PhaseDetector(chance=data.chance if data else "auto"))
    for each in callbacks:
        if isinstance(each, PhaseDetector) and each.horizon == "auto" and experiment:
            each.horizon = experiment.last_step or "auto"
    return callbacks


def _arguments(
    name: str, options: argparse.Namespace, data: LanguageData | None
) -> list[dict[str, Any]]:
    """Returns the arguments of each callback that a name in ``--measures`` stands for."""
    if name == "pga":
        shared = {"layers": options.layers, "k": options.k or "auto"}
        first, *others = dict.fromkeys(options.remove_components)
        return [
            shared | {"remove_components": first, "agreement": options.agreement},
            *(shared | {"remove_components": count, "name": f"c{count}"} for count in others),
        ]
    if name == "accuracy":
        return [{"unit": "sequence" if data and data.has_answers else "token"}]
    if name == "probe" and data and not data.has_answers:
        return [{"layers": options.layers} | _NEXT_TOKEN_PROBE]
    if name == "rankme":
        return [{"layer": options.layers}]
    return [{"layers": options.layers} if name in ("layers", "probe", "attention") else {}]


def _default_folder(model: str, data: Sequence[str]) -> str:
    """Names the folder after the command's arguments, so that the same command resumes."""
    parts = [*Path(model).parts[-3:], *(Path(name).stem for name in data)]
    name = re.sub(r"[^\w.=]+", "-", "-".join(parts)).strip("-.")[:100]
    return f"analyses/{name or 'here'}"


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer
