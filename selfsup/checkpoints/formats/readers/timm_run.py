"""Read checkpoints of timm's train.py, and any timm model that the user names."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from selfsup.checkpoints.formats import timm
from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.declared import read_sidecar
from selfsup.checkpoints.formats.export import METADATA_KEY
from selfsup.checkpoints.formats.standard import named_resnet
from selfsup.checkpoints.formats.state_dict import has_prefix
from selfsup.checkpoints.formats.wrappers import tensors_under
from selfsup.models.encoder import Encoder


def read(checkpoint: Checkpoint) -> Encoder | None:
    """Read a timm model whose name is in the file, in `args.yaml` or in `#arch`."""
    contents, options = checkpoint.contents, checkpoint.options
    if {'arch', 'version', 'state_dict'} <= contents.keys():
        # Like timm, prefer the EMA weights.
        keys = dict(teacher='state_dict_ema', online='state_dict')
        branch = checkpoint.choose_branch(
            [name for name, key in keys.items() if contents.get(key)] or ['online']
        )
        name, arguments = contents['arch'], checkpoint.args
        state = tensors_under(contents[keys[branch]])
    else:
        arguments = _read_arguments(checkpoint)
        if not (name := options.get('arch', arguments.get('model'))):
            return None
        branch, prefix = _find_model(checkpoint)
        state = named_resnet(tensors_under(checkpoint.state_dict, prefix))
    encoder = timm.read_run(str(name), arguments, state, str(checkpoint.path))
    encoder.branch = branch
    return encoder


def _read_arguments(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Return the arguments of train.py from the args.yaml next to the file, if any."""
    if METADATA_KEY in checkpoint.module_metadata:  # An export describes itself.
        return {}
    arguments = read_sidecar(checkpoint.path.with_name('args.yaml'))
    return arguments if {'model', 'gp', 'model_ema'} <= arguments.keys() else {}


def _find_model(checkpoint: Checkpoint) -> tuple[str, str]:
    """Return the branch and the key prefix of the timm model."""
    if checkpoint.backbones:
        network = checkpoint.network
    else:  # A timm model has several children, so a shared prefix is a wrapper's.
        levels = zip(*(key.split('.')[:-1] for key in checkpoint.state), strict=False)
        shared = takewhile(lambda names: len(set(names)) == 1, levels)
        prefix = ''.join(f'{names[0]}.' for names in shared)
        if has_prefix(checkpoint.state, 'backbone.'):
            prefix = 'backbone.'
        network = checkpoint.select(dict(online=[prefix]))
    return network.branch, network.prefix
