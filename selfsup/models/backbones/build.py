"""From a config to a backbone: ours, a user's, timm's or mmpretrain's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from selfsup.errors import UserError, construct
from selfsup.models.backbones.base import Backbone
from selfsup.registry import MODELS


def build_backbone(cfg: Any) -> Backbone:
    name = str(cfg.get('type')) if isinstance(cfg, Mapping) else ''
    library, _, model = name.partition('.')
    if library in ('timm', 'mmpretrain'):
        from selfsup.models.backbones.adapters import ADAPTERS  # slow to import

        options = {key: value for key, value in cfg.items() if key != 'type'}
        if options.get('pretrained') or options.get('checkpoint_path'):
            raise UserError(
                'A backbone in a config starts untrained. To start from weights, pass '
                '--init timm:NAME or --init FILE, which brings their normalisation.'
            )
        return construct(partial(ADAPTERS[library], model), options, 'backbone')
    backbone = MODELS.build(cfg)
    if not isinstance(backbone, Backbone):
        raise UserError(
            f'{type(backbone).__name__} is not a backbone. Derive it from '
            'selfsup.models.backbones.Backbone.'
        )
    return backbone
