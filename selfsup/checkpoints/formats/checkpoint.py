"""A third-party checkpoint file, as the reader of each format sees it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from selfsup.checkpoints.formats.locate import assign_branches, find_backbones
from selfsup.checkpoints.formats.state_dict import (
    State,
    has_prefix,
    sample_keys,
    strip_prefix,
)
from selfsup.checkpoints.formats.wrappers import unwrapped_tensors
from selfsup.errors import UserError, check_choice

OTHER_NETWORKS_HINT = (
    'For any timm model, append its name to the path, as in #arch=convnext_tiny. For a '
    'transformers model, pass the folder that has its config.json. Load any other '
    'network in Python, and pass the module as the weights.'
)


class Network(NamedTuple):
    """One backbone in a checkpoint, with any heads that are attached to it.

    Attributes:
        branch: 'online' or 'teacher'.
        state: Its tensors, with `prefix` removed from their keys.
    """

    branch: str
    state: State
    prefix: str = ''


@dataclass
class Checkpoint:
    """A checkpoint file, and what the user asks of it.

    Attributes:
        contents: The result of `safe_load(path)`.
        branch: The branch to read. None selects the format's default.
        options: The options after `#`. See `declared.split_options`.
    """

    path: Path
    contents: Mapping[str, Any]
    branch: str | None
    options: Mapping[str, Any]

    @cached_property
    def state_dict(self) -> Mapping[str, Any]:
        """The `state_dict` or `model` entry as it was saved, or else all contents."""
        entries = (self.contents.get(key) for key in ('state_dict', 'model'))
        return next((e for e in entries if isinstance(e, Mapping) and e), self.contents)

    @cached_property
    def state(self) -> State:
        """The tensors in `state_dict`, without wrappers in their keys."""
        return unwrapped_tensors(self.state_dict)

    @cached_property
    def backbones(self) -> list[str]:
        """The prefixes of the ResNets and ViTs in `state`."""
        return find_backbones(self.state)

    @property
    def args(self) -> Mapping[str, Any]:
        """The command-line arguments that a training script stored as `args`."""
        args = self.contents.get('args')
        args = getattr(args, 'state', args)  # the stub of an `argparse.Namespace`
        return args if isinstance(args, Mapping) else {}

    @property
    def module_metadata(self) -> Mapping[str, Any]:
        """The per-module `_metadata` that torch saves with a state dict."""
        metadata = getattr(self.state_dict, '_metadata', None)
        return metadata if isinstance(metadata, Mapping) else {}

    def choose_branch(self, branches: Collection[str]) -> str:
        """Return the branch that the user asked for, or else the first one."""
        check_choice('branch', branch := self.branch or next(iter(branches)), branches)
        return branch

    @cached_property
    def network(self) -> Network:
        """The ResNet or ViT to read, going by the names of the backbones."""
        branches = assign_branches(self.backbones)
        network = self.select(branches)
        # A teacher of another size is not an average of the student, but was distilled.
        if (
            network.branch == 'teacher'
            and not self.branch
            and 'prefix' not in self.options
        ):
            for student in (strip_prefix(self.state, p) for p in branches['online']):
                if _weight_shapes(student) != _weight_shapes(network.state):
                    self._refuse_to_guess([network.prefix, *branches['online']])
        return network

    def select(self, branches: Mapping[str, list[str]]) -> Network:
        """Return the network that the user asked for, or else the first branch's.

        Args:
            branches: The prefixes that each branch's backbone may have.
        """
        if (given := self.options.get('prefix')) is not None:
            if not has_prefix(self.state, given):
                raise UserError(
                    f'No key in {self.path} starts with {given!r}. It has '
                    f'{sample_keys(self.state)}.'
                )
            branch = 'teacher' if given in branches.get('teacher', ()) else 'online'
            branches = {branch: [given]}
        if not (found := [name for name, prefixes in branches.items() if prefixes]):
            self._refuse_unknown()
        prefixes = branches[branch := self.choose_branch(found)]
        state, *others = (strip_prefix(self.state, prefix) for prefix in prefixes)
        if not all(_equal(state, other) for other in others):  # One may have two names.
            self._refuse_to_guess(prefixes)
        return Network(branch, state, prefixes[0])

    def _refuse_unknown(self) -> NoReturn:
        hint = OTHER_NETWORKS_HINT
        if any('flat_param' in str(key) for key in self.state_dict):
            hint = (
                'These are the flattened weights of one FSDP rank. Pass a full state '
                "dict, such as DINOv2's eval/*/teacher_checkpoint.pth."
            )
        keys = sample_keys(self.state or self.state_dict) or 'no keys'
        raise UserError(
            f'{self.path} contains no backbone that we know. It has {keys}. {hint}'
        )

    def _refuse_to_guess(self, prefixes: list[str]) -> NoReturn:
        choices = ' or '.join(f'#prefix={prefix}' for prefix in prefixes)
        raise UserError(
            f'{self.path} contains several backbones, and does not say which one to '
            f'use. Append {choices} to the path.'
        )


def _equal(a: State, b: State) -> bool:
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def _weight_shapes(state: State) -> list[torch.Size]:
    """Return the shapes of the layers' weights, which leaves out a mask token."""
    return [value.shape for key, value in state.items() if key.endswith('.weight')]
