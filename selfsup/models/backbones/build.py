"""Build a built-in, custom, timm or mmpretrain backbone."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from selfsup.errors import UserError, check_instance, construct
from selfsup.models.backbones.base import Backbone
from selfsup.models.backbones.module import ModuleBackbone
from selfsup.registry import MODELS, qualified_type


def build_backbone(cfg: Any) -> Backbone:
    """Build a backbone from a config dict, or wrap a module as a `Backbone`.

    A `Backbone` is returned unchanged.
    """
    if isinstance(cfg, nn.Module):
        return cfg if isinstance(cfg, Backbone) else ModuleBackbone(cfg)
    name = str(qualified_type(cfg)) if isinstance(cfg, Mapping) else ''
    library, _, model = name.partition('.')
    if library in ('timm', 'mmpretrain'):
        from selfsup.models.backbones.adapters import ADAPTERS  # slow to import

        options = {key: cfg[key] for key in cfg if key not in ('type', '_scope_')}
        if options.get('pretrained') or options.get('checkpoint_path'):
            raise UserError(
                'A backbone in a config cannot load pretrained weights. To start from '
                'weights, pass --init timm:NAME or --init FILE, which also sets their '
                'normalisation.'
            )
        return construct(partial(ADAPTERS[library], model), options, 'backbone')
    backbone = MODELS.build(cfg)
    check_instance(backbone, Backbone, 'selfsup.models')
    return backbone
