"""Read solo-learn's checkpoints, with the settings in their args.json."""

from typing import Any

from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.declared import deit_heads, read_sidecar
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.checkpoints.formats.state_dict import has_prefix
from selfsup.models.encoder import Encoder

# The mean and std by dataset. solo-learn uses ImageNet's for all other datasets.
_STATISTICS = dict(
    cifar10=((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    cifar100=((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    stl10=((0.4914, 0.4823, 0.4466), (0.247, 0.243, 0.261)),
)


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a Lightning checkpoint that has solo-learn's online classifier."""
    is_lightning = 'pytorch-lightning_version' in checkpoint.contents
    state = checkpoint.state
    if not is_lightning or 'classifier.weight' not in state:
        return None
    # Other Lightning modules have a classifier too. solo-learn has no `nn.Sequential`,
    # DINOv2 or lightly backbones.
    if not {'backbone.', 'encoder.'} & {*checkpoint.backbones} or has_prefix(
        checkpoint.network.state, '0.', 'blocks.0.ls1.', 'layer2.0.shortcut.'
    ):
        return None
    arguments = read_sidecar(checkpoint.path.with_name('args.json'))
    network, known = checkpoint.network, dict[str, Any]()
    if (stem := network.state.get('conv1.weight')) is not None and stem.shape[-1] == 3:
        known['stem_padding'] = 2
    # MoCo v3 and MAE define their own ViTs.
    if arguments.get('method') not in (None, 'mocov3', 'mae'):
        known['num_heads'] = deit_heads(network.state)
    view: dict[str, Any] = dict(interpolation='bilinear')
    dataset = arguments.get('data', arguments).get('dataset')
    if dataset in _STATISTICS:
        mean, std = _STATISTICS[dataset]
        side = 96 if dataset == 'stl10' else 32
        view |= dict(mean=mean, std=std, resize=side, crop=side)
    return read_standard(checkpoint, network, view, assumed='mean' not in view, **known)
