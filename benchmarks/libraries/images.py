"""MONAI, diffusers, torchvision and timm, each in the LightningModule that a user would write."""

import copy

import diffusers
import lightning.pytorch as pl
import monai
import timm
import timm.loss
import timm.utils
import torch
from monai import transforms
from monai.networks import nets
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from .kit import (
    first_token,
    lightning_case,
    masks_of,
    mean_of_pixels,
    pixels,
    setup,
    shapes,
)


class Module(pl.LightningModule):
    """``loss(net, batch)`` serves both steps, unless validation has a ``validate`` of its own."""

    def __init__(self, net, loss, validate=None, lr=2e-3):
        super().__init__()
        self.net, self.loss, self.validate, self.lr = net, loss, validate, lr

    def training_step(self, batch, index):
        return self.loss(self.net, batch)

    def validation_step(self, batch, index):
        if self.validate:
            return self.validate(self, batch)
        return self.log("val_loss", self.loss(self.net, batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)


def scans(count, with_masks):
    images, boxes, classes = shapes(count)
    labels = (masks_of(boxes, classes)[:, None] > 0).float() if with_masks else classes
    items = [{"image": x.numpy(), "label": y.numpy()} for x, y in zip(images, labels, strict=True)]
    typed = transforms.EnsureTyped(["image", "label"] if with_masks else ["image"])
    scaled = transforms.Compose([typed, transforms.ScaleIntensityd("image")])
    return monai.data.DataLoader(monai.data.Dataset(items, scaled), batch_size=8)


def segmenter_case(net, criterion, layer, window):
    dice = monai.metrics.DiceMetric(include_background=False)

    def validate(module, batch):
        logits = monai.inferers.sliding_window_inference(batch["image"], window, 8, module.net)
        module.log("val_loss", criterion(logits, batch["label"]), batch_size=len(logits))
        score = dice(logits.argmax(1, keepdim=True), batch["label"]).mean()
        module.log("val_dice", score, batch_size=len(logits))

    model = Module(net, lambda net, x: criterion(net(x["image"]), x["label"]), validate)
    loaders = scans(64, True), scans(32, True)
    return lightning_case(model, *loaders, layer, lambda x: net(x["image"]), pixels)


@setup("MONAI UNet, Dice, sliding windows")
def unet():
    net = nets.UNet(2, 3, 2, (8, 16, 32), (2, 2), num_res_units=2)
    criterion = monai.losses.DiceLoss(to_onehot_y=True, softmax=True)
    return segmenter_case(net, criterion, "net.model.1.submodule.1.submodule.conv.unit1", (24, 24))


@setup("MONAI SegResNet, Dice and cross-entropy")
def segresnet():
    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    return segmenter_case(nets.SegResNet(2, 8, 3, 2), criterion, "net.up_layers.2", (32, 32))


@setup("MONAI DenseNet")
def densenet():
    net = nets.DenseNet(2, 3, 3, init_features=8, growth_rate=8, block_config=(2, 2))
    model = Module(net, lambda net, x: cross_entropy(net(x["image"]), x["label"]))
    loaders, layer = (scans(64, False), scans(32, False)), "net.features.denseblock2"
    return lightning_case(model, *loaders, layer, lambda x: net(x["image"]), mean_of_pixels)


def pictures(count):
    return DataLoader([{"images": image} for image in shapes(count, 16)[0]], 16)


@setup("diffusers DDPM")
def ddpm():
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    sizes = {"layers_per_block": 1, "block_out_channels": (16, 32), "norm_num_groups": 8}
    net, schedule = diffusers.UNet2DModel(16, **blocks, **sizes), diffusers.DDPMScheduler()

    def loss(net, batch):
        noise, steps = torch.randn_like(x := batch["images"]), torch.randint(1000, (len(x),))
        return mse_loss(net(schedule.add_noise(x, noise, steps), steps).sample, noise)

    loaders, layer = (pictures(64), pictures(256)), "net.up_blocks.1"
    return lightning_case(
        Module(net, loss), *loaders, layer, lambda x: loss(net, x), pixels, noise=0.15
    )


@setup("diffusers AutoencoderKL")
def autoencoder():
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }
    net = diffusers.AutoencoderKL(**blocks, block_out_channels=(16, 32), norm_num_groups=8)

    def loss(net, batch):
        posterior = net.encode(batch["images"]).latent_dist
        made = net.decode(posterior.sample()).sample
        return mse_loss(made, batch["images"]) + 1e-5 * posterior.kl().mean()

    loaders, layer = (pictures(64), pictures(64)), "net.encoder.mid_block.resnets.1"
    return lightning_case(
        Module(net, loss), *loaders, layer, lambda x: loss(net, x), mean_of_pixels, noise=0.03
    )


def detector_case(make, **options):
    def loader(count):
        items = [
            (image, {"boxes": box[None].float(), "labels": kind[None] + 1})
            for image, box, kind in zip(*shapes(count, 64), strict=True)
        ]
        return DataLoader(items, 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))

    def loss(net, batch):
        return sum(net(list(batch[0]), list(batch[1])).values())

    def own_loss():
        own = copy.deepcopy(net).train()
        return float(torch.tensor([loss(own, batch).item() for batch in val]).mean())

    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    net, val = make(backbone, num_classes=4, min_size=64, max_size=64, **options), loader(8)
    model = Module(net, loss, lambda module, batch: module.net(list(batch[0])), lr=1e-4)
    return lightning_case(
        model, loader(16), val, "net.backbone.body.layer4", lambda x: net(list(x[0])),
        mean_of_pixels, steps=4, loss=own_loss, noise=0.05 * (make is detection.FasterRCNN),
    )  # fmt: skip


@setup("torchvision Faster R-CNN")
def faster_rcnn():
    few = {"rpn_post_nms_top_n_train": 32, "rpn_post_nms_top_n_test": 16}
    return detector_case(detection.FasterRCNN, **few)


@setup("torchvision RetinaNet")
def retinanet():
    return detector_case(detection.RetinaNet)


def masked_images(count):
    images, boxes, classes = shapes(count)
    masks = masks_of(boxes, classes)
    masks[:, :2] = 255
    return DataLoader(TensorDataset(images, masks), 8)


def segmentation_case(net, layer):
    def loss(net, batch):
        each = {k: cross_entropy(x, batch[1], ignore_index=255) for k, x in net(batch[0]).items()}
        return each["out"] + 0.5 * each.get("aux", 0)

    loaders = masked_images(32), masked_images(16)
    return lightning_case(Module(net, loss), *loaders, layer, lambda x: net(x[0]), pixels, steps=8)


@setup("torchvision DeepLabV3, auxiliary head")
def deeplab():
    make = models.segmentation.deeplabv3_mobilenet_v3_large
    net = make(weights_backbone=None, num_classes=4, aux_loss=True)
    return segmentation_case(net, "net.backbone.16")


@setup("torchvision FCN")
def fcn():
    net = models.segmentation.fcn_resnet50(weights_backbone=None, num_classes=4)
    return segmentation_case(net, "net.backbone.layer4")


def classifier_case(net, loss, layer, pool):
    def validate(module, batch):
        logits = module.net(batch[0])
        module.log("val_loss", cross_entropy(logits, batch[1]))
        module.log("val_acc1", timm.utils.accuracy(logits, batch[1])[0])

    loaders = [DataLoader(TensorDataset(*shapes(count)[::2]), 16) for count in (128, 72)]
    return lightning_case(Module(net, loss, validate), *loaders, layer, lambda x: net(x[0]), pool)


@setup("timm ResNet, mixup")
def resnet():
    mixup, criterion = timm.data.Mixup(0.8, 1.0, num_classes=3), timm.loss.SoftTargetCrossEntropy()

    def loss(net, batch):
        images, targets = mixup(*batch)
        return criterion(net(images), targets)

    net = timm.create_model("resnet10t", num_classes=3)
    return classifier_case(net, loss, "net.layer4", mean_of_pixels)


@setup("timm ViT")
def vit():
    sizes = {"img_size": 32, "patch_size": 8, "depth": 3, "num_classes": 3, "drop_path_rate": 0.1}
    net, criterion = (
        timm.create_model("vit_tiny_patch16_224", **sizes),
        timm.loss.LabelSmoothingCrossEntropy(),
    )
    return classifier_case(
        net, lambda net, x: criterion(net(x[0]), x[1]), "net.blocks.2", first_token
    )
