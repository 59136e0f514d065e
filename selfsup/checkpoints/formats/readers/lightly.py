"""Read lightly's masked ViTs, and the CIFAR ResNet of its `ResNetGenerator`."""

from selfsup.checkpoints.formats.checkpoint import Checkpoint, Network
from selfsup.checkpoints.formats.declared import STATISTICS
from selfsup.checkpoints.formats.locate import first_stage_index
from selfsup.checkpoints.formats.standard import named_resnet, read_standard
from selfsup.checkpoints.formats.state_dict import (
    load_strict,
    without,
)
from selfsup.models.backbones import build_backbone
from selfsup.models.backbones.linear_stem_resnet import LinearStemResNet
from selfsup.models.encoder import Encoder


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read either kind of backbone, wherever the user's module keeps it."""
    network = checkpoint.network
    if 'layer2.0.shortcut.0.weight' in named_resnet(network.state):
        return _read_resnet(checkpoint, network)
    # Both masked ViTs keep the network as `vit`, next to their `mask_token`.
    token = checkpoint.state.get(network.prefix.removesuffix('vit.') + 'mask_token')
    if not network.prefix.endswith('vit.') or token is None:
        return None
    network = network._replace(state=dict(network.state, mask_token=token))
    return read_standard(checkpoint, network, assumed=True, position_resize='antialias')


def _read_resnet(checkpoint: Checkpoint, network: Network) -> Encoder:
    state = without(named_resnet(network.state), 'linear.')
    state = {key.replace('.shortcut.', '.downsample.'): v for key, v in state.items()}
    for key, value in state.items():
        layer, _, name = key.rpartition('.')
        if name.startswith('running_') and f'{layer}.weight' in state:
            # SplitBatchNorm has statistics for each split, and evaluates their mean.
            state[key] = value.view(-1, len(state[f'{layer}.weight'])).mean(0)
    # The stem's ReLU is not a child, so an `nn.Sequential` of the children lacks it.
    has_relu = first_stage_index(network.state) != 2
    view = STATISTICS['imagenet']  # the default of lightly's transforms
    encoder = read_standard(
        checkpoint, network._replace(state=state), view, assumed=True, stem_padding=1
    )
    if not has_relu:
        encoder.config = dict(encoder.config, type=LinearStemResNet.__name__)
        encoder.backbone = build_backbone(encoder.config).eval()
        load_strict(encoder.backbone, state, checkpoint.path)
    return encoder
