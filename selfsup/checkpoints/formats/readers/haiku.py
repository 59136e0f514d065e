"""Read BYOL's official checkpoints: dill pickles of Haiku parameters and BN state."""

import re
from collections.abc import Iterator
from typing import Any

from selfsup.checkpoints.formats.checkpoint import Checkpoint, Network
from selfsup.checkpoints.formats.safe_load import PickleStub, as_tensor
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.checkpoints.formats.state_dict import State
from selfsup.errors import UserError
from selfsup.models.encoder import Encoder

_TENSORS = {
    'w': 'weight',
    'scale': 'weight',
    'offset': 'bias',
    'mean_ema/average': 'running_mean',
    'var_ema/average': 'running_var',
}
_LAYERS = {
    'initial_conv': 'conv1',
    'initial_batchnorm': 'bn1',
    'shortcut_conv': 'downsample.0',
    'shortcut_batchnorm': 'downsample.1',
    **{f'conv_{n}': f'conv{n + 1}' for n in range(3)},
    **{f'batchnorm_{n}': f'bn{n + 1}' for n in range(3)},
}
_PATH = re.compile(r'[^/]+/(?:block_group_(\d)/block_(\d+)/)?(\w+)/(.+)')
_HEADS = re.compile(r'(projector|predictor|classifier|[^/]+/logits)/')


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a checkpoint of BYOL's official code."""
    if 'experiment_state' not in checkpoint.contents:
        return None
    states = _read_branches(checkpoint.contents['experiment_state'], checkpoint.path)
    branch = checkpoint.choose_branch(states)
    network, view = Network(branch, states[branch]), dict(interpolation='bicubic')
    return read_standard(checkpoint, network, view, style='haiku')


def _read_branches(experiment: Any, source: object) -> dict[str, State]:
    """Return the state dicts of the 'online' and 'teacher' backbones, with our keys.

    Args:
        experiment: The checkpoint's `experiment_state`, as loaded by `safe_load`.
        source: The name of the weights, for error messages.
    """
    try:
        # The named tuple starts with both networks' parameters, then both BN states.
        parts = experiment.args if isinstance(experiment, PickleStub) else experiment
        online, target, online_state, target_state = parts[:4]
        branches = dict(online=(online, online_state), teacher=(target, target_state))
        states = {
            name: dict(_backbone_tensors(trees)) for name, trees in branches.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{source} is not laid out as BYOL's ResNet v1 checkpoints are ({error!r})."
        ) from error
    if 'layer1.0.conv3.weight' not in states['online']:
        raise UserError(
            f'{source} has no bottleneck blocks. Such ResNets are not supported, '
            'because the position of the stride in their blocks differs between Haiku '
            'versions.'
        )
    return states


def _backbone_tensors(trees: tuple) -> Iterator[tuple[str, Any]]:
    """Yield the backbone's tensors, with our keys and in torch's layout."""
    for path, array in _leaves(trees, ''):
        path = path.replace('/~', '')
        if _HEADS.match(path) or path.endswith(('/counter', '/hidden')):
            continue
        if not (match := _PATH.fullmatch(path)):
            raise KeyError(path)
        group, block, layer, tensor = match.groups()
        prefix = '' if group is None else f'layer{int(group) + 1}.{block}.'
        value = as_tensor(array)
        value = value.permute(3, 2, 0, 1) if tensor == 'w' else value.flatten()
        yield f'{prefix}{_LAYERS[layer]}.{_TENSORS[tensor]}', value


def _leaves(node: Any, path: str) -> Iterator[tuple[str, PickleStub]]:
    """Yield each array with its path, from any of Haiku's mapping types."""
    if isinstance(node, PickleStub):
        if node.origin.endswith(('_reconstruct', '_frombuffer', '_create_array')):
            yield path, node
        else:
            yield from _leaves((node.args, node.state, node.entries), path)
    elif isinstance(node, dict):
        for key, child in node.items():
            internal = key.startswith('_')  # an internal field, such as _storage
            yield from _leaves(child, path if internal else f'{path}/{key}'.lstrip('/'))
    elif isinstance(node, list | tuple):
        for child in node:
            yield from _leaves(child, path)
