"""The part of a checkpoint that goes downstream: a backbone and its preprocessing."""

from pathlib import Path
from typing import Any

from torch import nn

from selfsup.checkpoints.format import load_whole
from selfsup.checkpoints.trust import vet_backbone
from selfsup.errors import check_choice
from selfsup.models.backbones import Backbone, build_backbone


def describe_branches(
    model: nn.Module, backbones: dict[str, Backbone]
) -> dict[str, str]:
    """Return the state dict prefix of each of `model`'s named backbones."""
    paths = {module: path for path, module in model.named_modules()}
    return {name: f'{paths[backbone]}.' for name, backbone in backbones.items()}


def restore_backbone(
    checkpoint: dict[str, Any], branch: str | None, source: Path
) -> tuple[Backbone, str]:
    """Build and load one branch's backbone; by default the method's own choice."""
    encoder = checkpoint['encoder']
    branch = branch or encoder['default_branch']
    check_choice('branch', branch, encoder['branches'])
    backbone = build_backbone(vet_backbone(encoder['backbone'], encoder['imports']))
    prefix = encoder['branches'][branch]
    state = {
        key.removeprefix(prefix): value
        for key, value in checkpoint['state_dict'].items()
        if key.startswith(prefix)
    }
    load_whole(backbone, state, source)
    return backbone, branch
