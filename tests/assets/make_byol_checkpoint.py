"""Write a checkpoint in BYOL's layout with real Haiku, and each network's features.

Usage: python make_byol_checkpoint.py STEM_CHANNELS FOLDER. byol/ holds the result for
4, with the pickle compressed by xz.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import dill
import haiku as hk
import jax
import numpy as np

stem, folder = int(sys.argv[1]), Path(sys.argv[2])
rng = np.random.default_rng(0)


class _ByolExperimentState(NamedTuple):
    online_params: Any
    target_params: Any
    online_state: Any
    target_state: Any
    opt_state: Any


def network(images, is_training):
    features = hk.nets.ResNet(
        (3, 4, 6, 3),
        num_classes=32 * stem,
        channels_per_group=[stem * 2**n for n in (2, 3, 4, 5)],
        initial_conv_config=dict(output_channels=stem),
        name='res_net50',
    )
    features.logits = lambda pooled: pooled  # BYOL's torso never calls this layer.
    pooled = features(images, is_training)
    with hk.name_scope('projector'):
        hk.Linear(2)(pooled)
    hk.Linear(2, name='classifier')(pooled)
    return pooled


def drawn(module, name, value):
    """Draw values that keep the signal alive, and that compress well."""
    if name == 'counter':
        return np.asarray(value)
    if name == 'w':
        step = 2.0 ** round(np.log2(np.prod(value.shape[:-1]) ** -0.5))
        return (step * rng.integers(-1, 2, value.shape)).astype(np.float32)
    positive = name == 'scale' or module.endswith('var_ema')
    return (positive + rng.integers(-1, 3, value.shape) / 8).astype(np.float32)


model = hk.without_apply_rng(hk.transform_with_state(network))
images = {n: rng.normal(size=(2, n, n + 16, 3)).astype(np.float16) for n in (48, 33)}
start = jax.eval_shape(
    lambda x: model.init(jax.random.key(0), x, True), np.float32(images[48])
)
start = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), start)
branches = {
    b: [hk.data_structures.map(drawn, t) for t in start] for b in ('online', 'teacher')
}
apply = jax.jit(lambda *inputs: model.apply(*inputs, False)[0])
arrays = {
    f'{b}_{n}': apply(*t, np.float32(x))
    for b, t in branches.items()
    for n, x in images.items()
}
np.savez(
    folder / 'features.npz', **arrays, **{f'images_{n}': x for n, x in images.items()}
)
# One branch in today's plain dicts, and one in the mapping type of older releases.
online, target = (
    branches['online'],
    map(hk.data_structures.to_immutable_dict, branches['teacher']),
)
params, state = zip(online, target, strict=True)
contents = dict(
    experiment_state=_ByolExperimentState(*params, *state, ()), step=1, rng=None
)
(folder / 'byol.pkl').write_bytes(dill.dumps(contents, protocol=2))
