"""GeometryCallback in Hugging Face's Trainer. test_every_loop.py has what all loops share."""

import os
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from integrations.loops import STEPS, TRAIN, VAL, InOrder, Net, hugging_face_trainer
from reporting.logger_files import as_dict, tensorboard_events, wandb_records

from geomcallbacks import (
    Epochs,
    HessianSpectrum,
    MeasurementWarning,
    PhaseDetector,
    RankMe,
    SetupError,
    TrainingAccuracy,
    geometry_suite,
)
from geomcallbacks.integrations.transformers import GeometryCallback

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


def train(measures, model=None, **options):
    trainer = hugging_face_trainer(model or Net(), measures, "run", **options)
    trainer.train()
    return trainer, measures[0].history


def logged(trainer, name):
    rows = [row for row in trainer.state.log_history if name in row]
    return [row["step"] for row in rows], [row[name] for row in rows]


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}


def sentences(count, seed):
    """Of several lengths, and with a column that the model doesn't take."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(1, 30, (3 + n % 5,), generator=generator) for n in range(count)]
    return [{"input_ids": row, "labels": int(row[0] % 3), "id": "a"} for row in rows]


def padded(examples):
    assert "id" not in examples[0]
    ids = torch.nn.utils.rnn.pad_sequence([e["input_ids"] for e in examples], batch_first=True)
    labels = torch.tensor([each["labels"] for each in examples])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def train_bert(measures, lora, **options):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=30, hidden_size=16, num_labels=3, **sizes)
    model = transformers.BertForSequenceClassification(config)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", lora_dropout=0.1))
    options |= {"use_cpu": True, "max_steps": 4, "report_to": [], "learning_rate": 0.02}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments("run", **EVALUATING | options),
        padded,
        sentences(64, 0),
        sentences(40, 1),
        compute_metrics=accuracy,
        callbacks=[GeometryCallback(measures)] if measures else [],
    )
    trainer.train()
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "options"),
    [(False, {}), (True, {}), (False, {"bf16": True}), (True, {"gradient_checkpointing": True})],
)
def test_it_takes_the_eval_data_and_collator_and_changes_nothing(lora, options):
    hessian = HessianSpectrum(k=1, trace_probes=0, density_probes=0, smallest=False, strict=True)
    measures = [*geometry_suite(every=2, strict=True), hessian]
    measured, bare = train_bert(measures, lora, **options), train_bert([], lora, **options)
    torch.testing.assert_close(measured.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)
    assert logged(measured, "eval_loss") == logged(bare, "eval_loss")
    history, tolerance = hessian.history, 0.03 if "bf16" in options else 1e-5
    for name in ("loss", "accuracy"):
        expected = pytest.approx(logged(bare, f"eval_{name}")[1], abs=tolerance)
        assert history.series(f"heldout_{name}/val")[1][1:] == expected
    assert history.series("hessian_top/val")[0] == [0, 4]


@pytest.mark.slow
def test_eval_datasets_are_groups_and_epochs_are_the_trainers():
    measures = [*geometry_suite(every=Epochs()), TrainingAccuracy()]
    groups = {"near": VAL[:40], "far": VAL[40:]}
    _, history = train(measures, eval_dataset=groups, max_steps=-1, num_train_epochs=2)
    assert history.series("rankme/near")[0] == history.series("rankme/far")[0] == [0, 12, 24]
    assert history.info("detector")[0].data["horizon"] == 24
    assert history.last("train_accuracy/train")[1] > 0.7


def test_the_detector_follows_a_logged_metric_and_stops_with_a_checkpoint():
    detector = PhaseDetector(
        signal=None, behavior="eval_accuracy", target=0.6, patience=2, stop_on="acquired"
    )
    trainer, history = train([detector], compute_metrics=accuracy, save_steps=100, **EVALUATING)
    assert history.series("eval_accuracy") == logged(trainer, "eval_accuracy")
    [event] = [each for each in detector.events if each.kind == "acquired"]
    assert trainer.state.global_step == event.detected_at < STEPS
    assert f"checkpoint-{event.detected_at}" in os.listdir("run")  # noqa: PTH208


def test_a_metric_that_is_never_logged_is_named():
    with pytest.warns(MeasurementWarning, match="'eval_acc'.*You log:.*eval_loss"):
        train([PhaseDetector(signal=None, behavior="eval_acc")], **EVALUATING)


def test_our_metric_picks_the_best_model_and_the_last_step_is_not_measured_on_it():
    best = {"metric_for_best_model": "heldout_loss/val", "greater_is_better": True}
    options = EVALUATING | best | {"load_best_model_at_end": True, "save_steps": 2}
    trainer, history = train(geometry_suite(every=100), **options)
    steps, losses = logged(trainer, "eval_loss")
    assert history.series("heldout_loss/val")[1][1:] == pytest.approx(losses)
    assert trainer.state.best_global_step == steps[losses.index(max(losses))] < STEPS


@pytest.mark.slow
def test_a_forecast_may_pick_the_best_model():
    options = EVALUATING | {"metric_for_best_model": "forecast_probability/val", "save_steps": 2}
    trainer, history = train(geometry_suite(every=[1]), **options)
    steps, odds = history.series("forecast_probability/val")
    assert steps[:3] == [1, 2, 4] and trainer.state.best_metric == max(odds[1:])


@pytest.mark.slow
def test_tensorboard_and_wandb_get_values_and_figures(tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    try:
        options = {"report_to": ["tensorboard", "wandb"], "logging_steps": 4}
        _, history = train(geometry_suite(every=4), **options)
    finally:
        wandb.finish()
        wandb.teardown()
    [folder] = {path.parent for path in tmp_path.rglob("*tfevents*") if "wandb" not in path.parts}
    events = tensorboard_events(SimpleNamespace(log_dir=str(folder)))
    steps, values = history.series("rankme/val")
    assert [each.step for each in events.Scalars("rankme/val")] == steps
    assert [each.step for each in events.Scalars("train/loss")] == [4, 8, 12]
    assert "_timeline/val" in events.Tags()["images"]
    rows = [as_dict(record.history.item) for record in wandb_records(tmp_path)[1]]
    ours = {row["train/global_step"]: row["rankme/val"] for row in rows if "rankme/val" in row}
    assert ours == dict(zip(steps, values, strict=True))
    assert [row["train/global_step"] for row in rows if "train/loss" in row] == [4, 8, 12]
    assert any("geometry/timeline" in row for row in rows)


@pytest.mark.slow
def test_a_loss_of_the_trainers_own_is_the_one_that_is_measured():
    class Doubling(InOrder):
        def compute_loss(self, model, inputs, **_):
            return 2 * model(**inputs)["loss"]

    plain, doubled = (train(geometry_suite(every=100), kind=k)[1] for k in (InOrder, Doubling))
    key = "heldout_loss/val"
    assert doubled.first(key)[1] == pytest.approx(2 * plain.first(key)[1])
    assert not doubled.notes(key)


def test_mistakes_name_the_line_to_write():
    arguments = transformers.TrainingArguments("run", use_cpu=True, report_to=[], max_steps=1)
    with pytest.raises(SetupError, match=r"GeometryCallback\(\[RankMe"):
        transformers.Trainer(Net(), arguments, callbacks=[RankMe()])
    late = transformers.Trainer(Net(), arguments, train_dataset=TRAIN)
    late.add_callback(RankMe())
    with pytest.raises(SetupError, match=r"GeometryCallback\(\[RankMe"):
        late.train()
