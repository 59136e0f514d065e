"""Find the ResNets and ViTs in a state dict, and the branch that each one is."""

import re
from collections.abc import Iterable

from selfsup.checkpoints.formats.state_dict import State, has_prefix

_VIT = re.compile(r'(.*\.|)(?:cls_token|class_token)')
_RESNET = re.compile(r'(.*\.|)(?:conv1|0)\.weight')
_TEACHER_WORDS = {'teacher', 'momentum', 'target', 'ema', 'key', 'k'}
_STUDENT_WORDS = {'student', 'anchor'}
_USUAL_PREFIXES = ('', 'backbone.', 'encoder.')


def find_backbones(state: State) -> list[str]:
    """Return the key prefix of every ResNet and ViT in `state`."""
    prefixes = []
    for key in state:
        if match := _VIT.fullmatch(key):
            found = has_prefix(
                state, f'{match[1]}patch_embed.', f'{match[1]}conv_proj.'
            )
        elif match := _RESNET.fullmatch(key):
            found = f'{match[1]}layer1.0.conv1.weight' in state
            found = found or first_stage_index(state, match[1]) is not None
        else:
            continue
        if found and match[1] not in prefixes:
            prefixes.append(match[1])
    return prefixes


def first_stage_index(state: State, prefix: str = '') -> int | None:
    """Return the index of `layer1` in an `nn.Sequential` of a ResNet's children.

    Returns:
        None if there is no such ResNet under `prefix`, or its stem is unknown.
    """
    stem = state.get(f'{prefix}0.weight')
    if stem is None or stem.ndim != 4:
        return None
    # The convolution and BN are followed by ReLU and pooling. A 3×3 stem may lack the
    # pooling. lightly's ResNet, known by its `shortcut` layers, has neither as a child.
    indices = [3, 4] if stem.shape[-1] == 3 else [4]
    if f'{prefix}3.0.shortcut.0.weight' in state:
        indices = [2]
    return next((i for i in indices if f'{prefix}{i}.0.conv1.weight' in state), None)


def assign_branches(prefixes: Iterable[str]) -> dict[str, list[str]]:
    """Group backbones' prefixes by the branch that they name, the default one first.

    Methods that have a student (DINO) or an anchor (MSN) evaluate their teacher.
    """
    teachers, students, others = [], [], []
    for prefix in prefixes:
        words = set(re.split(r'[._]', prefix.lower()))
        if words & _TEACHER_WORDS:
            teachers.append(prefix)
        elif words & _STUDENT_WORDS:
            students.append(prefix)
        else:
            others.append(prefix)
    usual = [prefix for prefix in others if prefix in _USUAL_PREFIXES]
    if students and not teachers:  # lightly calls this teacher just `backbone`.
        return dict(teacher=usual or others, online=students)
    if students and not usual:
        return dict(teacher=teachers, online=students)
    return dict(online=usual or others, teacher=teachers)
