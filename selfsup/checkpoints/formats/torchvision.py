"""The torchvision format: a state dict without the classifier.

The built-in ResNet already uses torchvision's keys.
"""

from pathlib import Path

from selfsup.checkpoints.formats.export import (
    Export,
    check_classic_vit,
    fit_positions,
    format_call,
    refuse,
    save_state_dict,
    standard_backbone,
    state_of,
    stem_code,
    vit_state,
)
from selfsup.checkpoints.formats.state_dict import Renaming, State, vit_blocks
from selfsup.models.backbones import MaskedViT, ResNet
from selfsup.models.backbones.resnet import BLOCKS_PER_STAGE
from selfsup.models.encoder import Encoder

_BLOCK = 'encoder.layers.encoder_layer_#.'
_VIT = Renaming(
    {
        'cls_token': 'class_token',
        'pos_embed': 'encoder.pos_embedding',
        'patch_embed.projection.': 'conv_proj.',
        'ln1.': 'encoder.ln.',
        **vit_blocks(
            _BLOCK,
            ln1='ln_1.',
            qkv='self_attention.in_proj_',
            proj='self_attention.out_proj.',
            ln2='ln_2.',
            fc1='mlp.0.',
            fc2='mlp.3.',
        ),
    }
)
# The published ViT weights use older keys for the MLP layers.
_PUBLISHED_VIT = Renaming(vit_blocks(_BLOCK, fc1='mlp.linear_1.', fc2='mlp.linear_2.'))
_LOAD = 'model.load_state_dict(torch.load(path, weights_only=True))'


def our_names(state: State) -> State:
    """Convert the keys of a torchvision ViT to ours. Other keys are unchanged."""
    return _PUBLISHED_VIT.ours(_VIT.ours(state))


def write(encoder: Encoder, path: Path) -> Export:
    """Write a state dict for torchvision's `ResNet` or `VisionTransformer`."""
    backbone = standard_backbone(encoder, 'torchvision')
    only_size = None
    if isinstance(backbone, MaskedViT):
        only_size = fit_positions(encoder)
        build = _vit_code(backbone)
        state = _VIT.theirs(vit_state(backbone, layer_scale=False))
    else:
        build, state = _resnet_code(backbone), state_of(backbone)
    save_state_dict(state, encoder, path)
    lines = [
        'import torch, torchvision',
        *build,
        _LOAD,
        'features = model.eval()(images)',
    ]
    return Export(lines, only_size=only_size)


def _resnet_code(resnet: ResNet) -> list[str]:
    """Return the code that builds the matching torchvision ResNet."""
    refuse('torchvision', 'ResNet of this width', unless=resnet.width == 1)
    refuse(
        'torchvision',
        'ResNet with the stride on the 1×1 convolution',
        unless=resnet.style == 'pytorch',
    )
    model = f'resnet{resnet.depth}()'
    if resnet.depth in (10, 200):
        block = f'torchvision.models.resnet.{type(resnet.blocks()[0]).__name__}'
        model = f'ResNet({block}, {list(BLOCKS_PER_STAGE[resnet.depth])})'
    no_head = 'model.fc = torch.nn.Identity()'
    return [f'model = torchvision.models.{model}', *stem_code(resnet), no_head]


def _vit_code(vit: MaskedViT) -> list[str]:
    """Return the code that builds the matching torchvision ViT."""
    check_classic_vit(vit, 'torchvision')
    refuse('torchvision', 'ViT that averages its tokens', unless=vit.pool == 'cls')
    refuse('torchvision', 'ViT for non-RGB images', unless=vit.in_channels == 3)
    norm = f'norm_layer=lambda width: torch.nn.LayerNorm(width, {vit.norm_eps!r})'
    extra_arguments = [norm] if vit.norm_eps != 1e-6 else []
    model = format_call(
        'torchvision.models.VisionTransformer',
        *extra_arguments,
        image_size=vit.img_size,
        patch_size=vit.patch_size,
        num_layers=vit.arch.num_layers,
        num_heads=vit.arch.num_heads,
        hidden_dim=vit.arch.embed_dims,
        mlp_dim=vit.arch.feedforward_channels,
    )
    return [f'model = {model}', 'model.heads = torch.nn.Identity()']
