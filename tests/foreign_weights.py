"""Other libraries' networks and checkpoint layouts, for the tests of reading."""

import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import assert_same_features, scrambled
from mmengine.config import Config
from mmengine.logging import HistoryBuffer

import selfsup

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))

OTHER_IMAGES = torch.randn(2, 3, 96, 48, generator=torch.Generator().manual_seed(1))


def resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)
    model.fc = torch.nn.Identity()
    return scrambled(model)


def vit(**options):
    sizes = dict(img_size=64, patch_size=16, embed_dim=192, depth=2, num_heads=3)
    return scrambled(
        timm.models.VisionTransformer(**sizes | dict(num_classes=0) | options)
    )


def under(prefix, network, *extra):
    state = dict(network.state_dict(), **{name: torch.zeros(3) for name in extra})
    return {prefix + name: value for name, value in state.items()}


@torch.no_grad()
def check(path, network, branch=None, images=IMAGES):
    encoder = selfsup.load(path, branch=branch)
    assert_same_features(encoder(images), network(images))
    return encoder


def check_sizes(path, network, branch=None, other=OTHER_IMAGES):
    """Compare the features at the network's own image size, and at another."""
    encoder = check(path, network, branch)
    with torch.no_grad():
        assert_same_features(encoder(other), network(other))
    return encoder


def resizing(network, offset=0.0, antialias=False):
    """Run a timm ViT at any size, with positions that `F.interpolate` resizes."""

    def features(images):
        patches = network.patch_embed.proj(images)
        first, table = network.pos_embed[:, :1], network.pos_embed[:, 1:]
        old, new = network.patch_embed.grid_size, patches.shape[2:]
        table = table.mT.unflatten(2, old)
        if new != old:
            factors = [(n + offset) / o for n, o in zip(new, old, strict=True)]
            size = dict(scale_factor=factors) if offset else dict(size=new)
            table = F.interpolate(table, **size, mode='bicubic', antialias=antialias)
        prefix = [network.cls_token + first, *getattr(network, 'registers', ())]
        prefix = torch.cat(prefix, 1).expand(len(images), -1, -1)
        tokens = torch.cat([prefix, (patches + table).flatten(2).mT], 1)
        return network.norm(network.blocks(tokens))[:, 0]

    return features


def openmmlab(state, backbone, **normalisation):
    statistics = dict(mean=[100, 110, 120], std=[50, 60, 70], **normalisation)
    text = Config(
        dict(model=dict(backbone=backbone), data_preprocessor=statistics)
    ).pretty_text
    return dict(
        state_dict=state, meta=dict(cfg=text), message_hub=HistoryBuffer([1.0], [1])
    )


VIT = dict(
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=4,
    image_size=32,
    patch_size=8,
)
