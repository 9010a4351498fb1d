"""lightly: several views of each image, and no validation data."""

import copy

import pytorch_lightning as pl
import timm
import torch
import torchvision
from lightly import loss as losses
from lightly import transforms
from lightly.models import utils
from lightly.models.modules import MAEDecoderTIMM, MaskedVisionTransformerTIMM, heads
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_pil_image

from .kit import lightning_case, mean_loss, mean_of_pixels, mean_of_tokens, setup, shapes


class Joint(pl.LightningModule):
    def __init__(self, projector, criterion):
        super().__init__()
        resnet = torchvision.models.resnet18()
        self.backbone = nn.Sequential(*list(resnet.children())[:-1])
        self.projection_head, self.criterion = projector, criterion

    def forward(self, x):
        return self.projection_head(self.backbone(x).flatten(1))

    def loss(self, views):
        return self.criterion(self.forward(views[0]), self.forward(views[1]))

    def training_step(self, batch, index):
        return self.loss(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 3e-4)


class SimSiam(Joint):
    def __init__(self):
        super().__init__(
            heads.SimSiamProjectionHead(512, 128, 64), losses.NegativeCosineSimilarity()
        )
        self.prediction_head = heads.SimSiamPredictionHead(64, 32, 64)

    def forward(self, x):
        z = super().forward(x)
        return z.detach(), self.prediction_head(z)

    def loss(self, views):
        (z0, p0), (z1, p1) = self.forward(views[0]), self.forward(views[1])
        return (self.criterion(z0, p1) + self.criterion(z1, p0)) / 2


class WithMomentum(Joint):
    def __init__(self, make_projector, criterion):
        super().__init__(make_projector(), criterion)
        self.teacher, self.teacher_head = copy.deepcopy(self.backbone), make_projector()
        utils.deactivate_requires_grad(self.teacher)
        utils.deactivate_requires_grad(self.teacher_head)

    def teach(self, x):
        return self.teacher_head(self.teacher(x).flatten(1)).detach()

    def loss(self, views):
        return self.criterion(self.forward(views[0]), self.teach(views[1]))

    def training_step(self, batch, index):
        utils.update_momentum(self.backbone, self.teacher, m=0.99)
        utils.update_momentum(self.projection_head, self.teacher_head, m=0.99)
        return self.loss(batch[0])


class DINO(WithMomentum):
    def loss(self, views):
        taught = [self.teach(view) for view in views[:2]]
        return self.criterion(taught, [self.forward(view) for view in views], epoch=0)


class MAE(Joint):
    def __init__(self):
        pl.LightningModule.__init__(self)
        vit = timm.models.VisionTransformer(32, 4, embed_dim=48, depth=3, num_heads=2)
        self.backbone = MaskedVisionTransformerTIMM(vit=vit)
        self.decoder = MAEDecoderTIMM(64, 4, 3, 48, 32, 2, 2)

    def loss(self, views):
        images = views[0]
        kept, masked = utils.random_token_mask((len(images), 65), 0.75, device=images.device)
        encoded = self.decoder.embed(self.backbone.encode(images=images, idx_keep=kept))
        tokens = utils.repeat_token(self.decoder.mask_token, (len(images), 65))
        decoded = self.decoder.decode(utils.set_at_index(tokens, kept, encoded))
        made = self.decoder.predict(utils.get_at_index(decoded, masked))
        return nn.functional.mse_loss(
            made, utils.get_at_index(utils.patchify(images, 4), masked - 1)
        )


def views_case(model, transform, layer="backbone.7", pool=mean_of_pixels, **options):
    """The views are made once, so that the hand calculation sees the same ones."""
    images, _, classes = shapes(64)
    pictures = [to_pil_image((image / 2 + 0.2).clamp(0, 1)) for image in images]
    data = [(transform(x), int(y), "a.png") for x, y in zip(pictures, classes, strict=True)]
    in_order = DataLoader(data, 16)

    def loss():
        return mean_loss(model, lambda batch: model.training_step(batch, 0), in_order)

    def call(batch):
        model.loss(batch[0]) if isinstance(model, MAE) else model(batch[0][0])

    train, options = DataLoader(data, 16, shuffle=True), options | {"batches": lambda: in_order}
    return lightning_case(model, train, None, layer, call, pool, pl, 12, loss=loss, **options)


@setup("lightly SimCLR")
def simclr():
    model = Joint(heads.SimCLRProjectionHead(512, 128, 64), losses.NTXentLoss())
    return views_case(model, transforms.SimCLRTransform(32))


@setup("lightly VICReg")
def vicreg():
    model = Joint(heads.VICRegProjectionHead(512, 128, 128), losses.VICRegLoss())
    return views_case(model, transforms.VICRegTransform(32))


@setup("lightly SimSiam")
def simsiam():
    return views_case(SimSiam(), transforms.SimSiamTransform(32))


@setup("lightly MoCo")
def moco():
    criterion = losses.NTXentLoss(memory_bank_size=(128, 64))
    model = WithMomentum(lambda: heads.MoCoProjectionHead(512, 128, 64), criterion)
    return views_case(model, transforms.MoCoV2Transform(32))


@setup("lightly DINO")
def dino():
    model = DINO(lambda: heads.DINOProjectionHead(512, 64, 32, 128), losses.DINOLoss(128))
    crops = transforms.DINOTransform(global_crop_size=32, local_crop_size=16, n_local_views=2)
    return views_case(model, crops)


@setup("lightly MAE")
def mae():
    views = transforms.MAETransform(32)
    return views_case(MAE(), views, "backbone.vit.blocks.2", mean_of_tokens, noise=0.2)
