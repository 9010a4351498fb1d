"""pytorch-forecasting: the library's own LightningModules, on seasonal series."""

import numpy as np
import pandas as pd
import pytorch_forecasting as pf

from .kit import flat, lightning_case, mean_of_tokens, setup


def series_case(kind, layer, pool, data_options=(), **options):
    time = np.arange(90)
    frames = [
        pd.DataFrame({"series": str(n), "time": time}).assign(
            value=50 + n + 5 * np.sin(time / 2 + n) + np.random.randn(len(time)) / 3
        )
        for n in range(8)
    ]
    frame = pd.concat(frames, ignore_index=True)
    train = pf.TimeSeriesDataSet(
        frame[frame.time < 70],
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=18,
        max_prediction_length=6,
        time_varying_unknown_reals=["value"],
        **dict(data_options),
    )
    val = pf.TimeSeriesDataSet.from_dataset(train, frame, min_prediction_idx=70)
    model = kind.from_dataset(train, learning_rate=0.02, **options)
    loaders = train.to_dataloader(True, 32), val.to_dataloader(False, 40)
    return lightning_case(model, *loaders, layer, lambda batch: model(batch[0]), pool, steps=60)


@setup("pytorch-forecasting TFT")
def fusion_transformer():
    known = {"add_relative_time_idx": True, "static_categoricals": ["series"]}
    model, loss = pf.TemporalFusionTransformer, pf.QuantileLoss()
    return series_case(model, "output_layer.input", mean_of_tokens, known, loss=loss)


@setup("pytorch-forecasting N-BEATS")
def nbeats():
    return series_case(pf.NBeats, "net_blocks.5.fc.4", flat, widths=[16, 32])


@setup("pytorch-forecasting N-HiTS")
def nhits():
    return series_case(pf.NHiTS, "model.blocks.2.layers.layers.4.input", flat, hidden_size=32)


@setup("pytorch-forecasting DeepAR")
def deepar():
    return series_case(pf.DeepAR, "distribution_projector.input", mean_of_tokens, hidden_size=16)


@setup("pytorch-forecasting TiDE")
def tide():
    return series_case(pf.TiDEModel, "model.decoders.1", flat, hidden_size=32, loss=pf.MAE())
