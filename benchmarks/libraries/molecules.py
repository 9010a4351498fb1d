"""chemprop: message passing over molecules, with targets scaled for training."""

import random

import numpy as np
from chemprop import data, models, nn

from .kit import flat, lightning_case, setup


def molecules_case(target, predictor):
    def dataset(count):
        chains = ["".join(random.choices("CCCNO", k=random.randint(3, 9))) for _ in range(count)]
        points = [data.MoleculeDatapoint.from_smi(x, np.array([target(x)])) for x in chains]
        return data.MoleculeDataset(points)

    train, val = dataset(256), dataset(96)
    passing = nn.BondMessagePassing(d_h=32)
    model = models.MPNN(passing, nn.MeanAggregation(), predictor(train, val), batch_norm=True)
    loaders = (
        data.build_dataloader(train, 32, seed=0),
        data.build_dataloader(val, 32, shuffle=False),
    )
    layer = "predictor.ffn.1.2.input"
    return lightning_case(model, *loaders, layer, lambda batch: model(batch.bmg), flat, steps=60)


@setup("chemprop regression")
def regression():
    def predictor(train, val):
        val.normalize_targets(scaler := train.normalize_targets())
        unscale = nn.UnscaleTransform.from_standard_scaler(scaler)
        return nn.RegressionFFN(input_dim=32, hidden_dim=32, output_transform=unscale)

    return molecules_case(lambda x: 100 + 40 * x.count("O") / len(x), predictor)


@setup("chemprop classification")
def classification():
    def predictor(train, val):
        return nn.BinaryClassificationFFN(input_dim=32, hidden_dim=32)

    return molecules_case(lambda x: float("O" in x), predictor)
