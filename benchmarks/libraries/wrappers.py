"""neuralforecast, PyTorch Tabular and TorchGeo, which make the Trainer or the module themselves."""

import neuralforecast
import numpy as np
import pandas as pd
import pytorch_tabular
from neuralforecast import models as forecasters
from neuralforecast.tsdataset import TimeSeriesDataModule
from pytorch_tabular import config, models
from torch.utils.data import DataLoader
from torchgeo import trainers

from .kit import Case, flat, lightning_case, masks_of, mean_of_pixels, pixels, setup, shapes


def forecaster_case(kind, layer, pool, **options):
    time = np.arange(90)
    waves = [50 + n + 5 * np.sin(time / 2 + n) + np.random.randn(90) / 3 for n in range(32)]
    frame = pd.concat(
        pd.DataFrame({"unique_id": n, "ds": time, "y": y}) for n, y in enumerate(waves)
    )
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)

    def fit(callbacks):
        model = kind(
            6, 18, max_steps=40, val_check_steps=40, callbacks=callbacks, **quiet, **options
        )
        (library := neuralforecast.NeuralForecast([model], 1)).fit(frame, val_size=6)
        [case.model] = library.models
        case.model.trainer = None  # the library has removed it, and self.log looks for it
        case.batches = TimeSeriesDataModule(library.dataset, valid_batch_size=32).val_dataloader
        library.save("saved", overwrite=True)
        neuralforecast.NeuralForecast.load("saved")

    def loss():
        return float(case.model.metrics["ptl/val_loss"])

    case = Case(None, fit, None, layer, lambda x: case.model.validation_step(x, 0), pool, loss)
    return case


@setup("neuralforecast MLP")
def mlp():
    return forecaster_case(forecasters.MLP, "out.input", flat, hidden_size=32)


@setup("neuralforecast PatchTST")
def patches():
    def pool(states, batch):
        return states.mean(1)

    sizes = {"hidden_size": 16, "n_heads": 2, "patch_len": 6, "stride": 3, "encoder_layers": 2}
    return forecaster_case(forecasters.PatchTST, "model.backbone.encoder.layers.1", pool, **sizes)


def table_case(model_config, layer, pool):
    def table(count):
        frame = pd.DataFrame(np.random.randn(count, 4), columns=list("abcd"))
        return frame.assign(kind=np.random.choice(list("xyz"), count), y=(frame.a > frame.b) * 1)

    train, val = table(512), table(128)
    library = pytorch_tabular.TabularModel(
        data_config=config.DataConfig(["y"], list("abcd"), ["kind"]),
        model_config=model_config,
        optimizer_config=config.OptimizerConfig(),
        trainer_config=config.TrainerConfig(max_epochs=4, checkpoints=None, progress_bar="none"),
        verbose=False,
    )

    def fit(callbacks):
        library.fit(train, val, callbacks=callbacks)
        case.model, case.batches = library.model, library.datamodule.val_dataloader

    def loss():
        return float(library.trainer.callback_metrics["valid_loss"])

    case = Case(None, fit, None, layer, lambda batch: case.model(batch), pool, loss)
    return case


@setup("PyTorch Tabular, category embeddings")
def category_embeddings():
    return table_case(
        models.CategoryEmbeddingModelConfig("classification", layers="32-16"), "_backbone", flat
    )


@setup("PyTorch Tabular FT-Transformer")
def ft_transformer():
    model = models.FTTransformerConfig("classification", num_attn_blocks=2, num_heads=2)
    return table_case(
        model, "_backbone.transformer_blocks.mha_block_1", lambda states, _: states[:, -1]
    )


def scenes(count, key):
    images, boxes, classes = shapes(count)
    targets = masks_of(boxes, classes) if key == "mask" else classes
    return DataLoader([{"image": x, key: y} for x, y in zip(images, targets, strict=True)], 8)


def scenes_case(task, key, layer, pool):
    loaders = scenes(64, key), scenes(32, key)
    return lightning_case(task, *loaders, layer, lambda batch: task(batch["image"]), pool, steps=16)


@setup("TorchGeo segmentation")
def segmentation():
    task = trainers.SemanticSegmentationTask("unet", "resnet18", num_classes=4, loss="jaccard")
    return scenes_case(task, "mask", "model.decoder.blocks.4", pixels)


@setup("TorchGeo classification")
def classification():
    return scenes_case(
        trainers.ClassificationTask("resnet18", num_classes=3),
        "label",
        "model.layer4",
        mean_of_pixels,
    )
