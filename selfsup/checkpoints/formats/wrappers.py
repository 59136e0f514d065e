"""Remove what DDP, torch.compile and similar wrappers add to a state dict's keys."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from selfsup.checkpoints.formats.state_dict import State

_WRAPPER = re.compile(
    r'(?<![^.])(_orig_mod|_(forward|fsdp_wrapped|checkpoint_wrapped)_module)\.'
)
# DDP's and EMA wrappers' name is separate, because some networks also use it.
_MODULE = r'(?:module\.)*'
_MAX_NESTING = 4  # A dict in a pickle can contain itself.


def unwrap_name(name: str) -> str:
    """Remove all wrappers from a key."""
    return re.sub(rf'(?<![^.]){_MODULE}', '', _WRAPPER.sub('', name))


def unwrapped_tensors(contents: Any) -> State:
    """Return the tensors in nested dicts, by their dotted paths without wrappers."""
    tensors, state = dict(_nested_tensors(contents)), State()
    for name, value in tensors.items():
        short = unwrap_name(name)
        # A wrapped copy keeps its name if it would replace another tensor.
        state[name if short in tensors or short in state else short] = value
    return state


def tensors_under(contents: Any, prefix: str = '') -> State:
    """Return the tensors under an unwrapped `prefix`, and remove the prefix.

    A submodule called `module` keeps its name, as any timm model needs.
    """
    parts = (re.escape(f'{part}.') for part in prefix.split('.')[:-1])
    start, state = re.compile(_MODULE.join(['', *parts, ''])), State()
    for name, value in _nested_tensors(contents):
        if match := start.match(name := _WRAPPER.sub('', name)):
            state[name[match.end() :]] = value
    return state


def _nested_tensors(
    node: Any, prefix: str = '', depth: int = 0
) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(node, Mapping) or depth == _MAX_NESTING:
        return
    for key, value in node.items():
        if isinstance(value, Tensor):
            yield f'{prefix}{key}', value
        else:
            yield from _nested_tensors(value, f'{prefix}{key}.', depth + 1)
