"""PyTorch Geometric, with its Lightning data modules and torchmetrics objects."""

import lightning.pytorch as pl
import torch
from torch.nn.functional import cross_entropy
from torch_geometric import nn
from torch_geometric.data.lightning import LightningDataset, LightningNodeData
from torch_geometric.datasets import FakeDataset
from torch_geometric.transforms import RandomNodeSplit
from torchmetrics import Accuracy

from .kit import Case, flat, mean_loss, setup, trainer


class Graphs(pl.LightningModule):
    def __init__(self, gnn, head=None):
        super().__init__()
        self.gnn, self.head = gnn, head
        self.train_acc, self.val_acc = (Accuracy("multiclass", num_classes=3) for _ in range(2))

    def scored(self, data, split):
        states = self.gnn(data.x, data.edge_index)
        if self.head:
            return self.head(nn.global_add_pool(states, data.batch)), data.y
        return states[data[f"{split}_mask"]], data.y[data[f"{split}_mask"]]

    def training_step(self, data, index):
        logits, classes = self.scored(data, "train")
        self.train_acc(logits.softmax(-1), classes)
        self.log("train_acc", self.train_acc, on_step=False, on_epoch=True, batch_size=len(classes))
        return cross_entropy(logits, classes)

    def validation_step(self, data, index):
        logits, classes = self.scored(data, "val")
        self.val_acc(logits.softmax(-1), classes)
        self.log("val_acc", self.val_acc, batch_size=len(classes))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def graphs_case(model, data, layer):
    def fit(callbacks):
        trainer(callbacks).fit(model, data)

    def call(batch):
        return cross_entropy(*model.scored(batch, "val"))

    def loss():
        return mean_loss(model, call, data.val_dataloader())

    return Case(model, fit, data.val_dataloader, layer, call, flat, loss)


@setup("PyG GIN, graph classes")
def gin():
    graphs = FakeDataset(192, 12, 3, 8, num_classes=3, task="graph")
    data = LightningDataset(graphs[:128], graphs[128:], batch_size=32)
    model = Graphs(nn.GIN(8, 32, 3, jk="cat"), nn.MLP([32, 32, 3], dropout=0.2))
    return graphs_case(model, data, "gnn.convs.2")


@setup("PyG GCN, node masks")
def gcn():
    graph = FakeDataset(1, 300, 4, 8, num_classes=3, task="node")[0]
    graph = RandomNodeSplit(num_val=80, num_test=40)(graph)
    data = LightningNodeData(graph, loader="full")
    return graphs_case(Graphs(nn.GCN(8, 32, 3, 3, dropout=0.2)), data, "gnn.convs.2.input")
