"""Each recipe, shrunk, on a real Trainer."""

from importlib.resources import files

import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch.callbacks import ModelCheckpoint
from measures.lm_kit import fit, same_weights

from geomrecipes.algorithmic import Algorithmic
from geomrecipes.icl_regression import InContextRegression, Tasks
from geomrecipes.induction import Induction, Language
from geomrecipes.posttraining import DPO, RL, SFT, PostTraining
from geomrecipes.posttraining.experiment import Pretraining
from geomrecipes.recipe import Optimization, Recipe
from geomrecipes.stages import Chains
from geomrecipes.three_phases import ThreePhases
from geomrecipes.transformer import Size

pytestmark = pytest.mark.slow

CHAINS = Chains(16, 8, nbeta=10, localization=100, step_size=1e-4, chains=2, draws=8)
TINY = Size(layers=1, width=16, heads=2, mlp_ratio=1)


def history_of(trainer):
    history = trainer.callbacks[0].history
    failed = [
        key for key, note in history.to_frame()[["key", "note"]].values if "Error" in str(note)
    ]
    assert not failed
    return history


@pytest.mark.parametrize("recipe", ["icl_regression", "induction", "three_phases", "posttraining"])
def test_configs_fit_their_recipes(recipe):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(Recipe, "model")
    for path in (files("geomrecipes.configs") / recipe).iterdir():
        parsed = parser.parse_object({"model": yaml.safe_load(path.read_text())["model"]})
        assert parsed.model.class_path.startswith(f"geomrecipes.{recipe}")


def test_induction_records_its_measures():
    torch.manual_seed(0)
    recipe = Induction(
        language=Language(5000),
        vocabulary=32,
        context=16,
        size=Size(2, 16, 2, 0),
        optimization=Optimization(lr=1e-2, warmup=0),
        batch_size=16,
        held_out=16,
        every=[],
        llc=CHAINS,
    )
    history = history_of(fit(recipe, steps=40))
    for key in ("bigram_score/text", "ngram_loss/text/3"):
        assert history.last(key)[1] < history.first(key)[1] - 0.1
    for key in ("llc/text", "echolalia/text", "prefix_matching_heads/repeated/blocks.1/1"):
        assert history.series(key)[0] == [0, 40]

    inputs, targets = recipe.groups["repeated"]
    for row, wanted in zip(inputs.tolist(), targets.tolist(), strict=True):
        copied = [row[row.index(t) + 1] if t in row[:i] else -100 for i, t in enumerate(row)]
        assert wanted == copied


def test_regression_learns_in_context():
    torch.manual_seed(0)
    recipe = InContextRegression(
        Tasks(dimensions=1, pairs=3),
        Size(2, 16, 2, 1),
        Optimization(lr=1e-2, warmup=20, weight_decay=0),
        batch_size=64,
        held_out=256,
        scales=(3,),
        every=[],
        llc=CHAINS,
        llc_every=[],
    )
    history = history_of(fit(recipe, steps=300))
    first, last = (history.last(f"loss_at/val/{pair}")[1] for pair in (1, 3))
    assert first > 0.8  # nothing gives the first y away
    assert last < 0.7 * first
    assert history.last("heldout_r2/inputs_x3")[1] > history.first("heldout_r2/inputs_x3")[1]
    assert history.first("norm_weight/val/norm") == (0, 1)
    assert history.series("llc/val")[0] == [0, 300]


def test_the_toy_collapses_then_expands_and_learns_common_classes_first():
    torch.manual_seed(0)
    history = history_of(fit(ThreePhases(every=10), steps=120))
    ranks = history.series("rankme/train")[1]
    assert min(ranks) < 0.7 * min(ranks[0], ranks[-1])
    common, rare = (history.series(f"class_probability/train/{c}")[1] for c in (0, 15))
    assert all(a > b for a, b in zip(common[2:], rare[2:], strict=True))


def post_training(objective, **arguments):
    torch.manual_seed(0)
    return PostTraining(
        objective,
        pretraining=Pretraining(steps=30, lr=1e-2),
        size=arguments.pop("size", TINY),
        tasks=("CMP2", "PAR3"),
        trained=("CMP2",),
        held_out=16,
        samples=2,
        every=[],
        batch_size=8,
        **arguments,
    )


@pytest.mark.parametrize("objective", [SFT(), DPO(), RL()], ids=["sft", "dpo", "rl"])
def test_post_training_moves_the_policy_alone_and_resumes_exactly(objective):
    whole = post_training(objective)
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = fit(whole, [saver], steps=4, enable_checkpointing=True)
    assert history_of(trainer).series("sampled_pass_at/PAR3/1")[0] == [0, 4]
    base = torch.load("base.ckpt")["state_dict"]
    assert torch.equal(whole.reference.head.weight, base["net.head.weight"])
    assert not same_weights(whole.net, whole.reference)

    resumed = post_training(objective)
    fit(resumed, steps=4, ckpt_path="saved/step=2.ckpt")
    assert same_weights(resumed, whole)


def test_the_base_can_be_an_algorithmic_checkpoint(tmp_path):
    base = Algorithmic(TINY, tasks=["CMP2"], style="terse", held_out=16)
    trainer = fit(base)
    trainer.save_checkpoint("base")
    recipe = post_training(SFT(), base="base")
    history = history_of(fit(recipe))
    assert history.first("heldout_loss/CMP2")[1] == history_of(trainer).last("heldout_loss/CMP2")[1]

    with pytest.raises(ValueError, match="holds another model"):
        fit(post_training(SFT(), base="base", size=Size(1, 8, 2)))
    with pytest.raises(ValueError, match="There is no file"):
        fit(post_training(SFT(), base="missing"))
    (tmp_path / "notes").write_text("no weights here")
    with pytest.raises(ValueError, match="not a checkpoint"):
        fit(post_training(SFT(), base="notes"))
