"""Vetting the backbone config in a checkpoint, which anyone may have written.

MMEngine's registries import and call any dotted name, so a name must be found among
the registered components before it reaches one.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from selfsup.environment import prepare_mmpretrain
from selfsup.errors import UserError
from selfsup.models.backbones import Backbone
from selfsup.registry import MODELS

# Options that would read other files or download; the checkpoint has the weights.
_LOADING_OPTIONS = ('init_cfg', 'pretrained', 'checkpoint_path', 'cache_dir')


def check_backbone_config(
    cfg: Mapping[str, Any], imports: Sequence[str]
) -> dict[str, Any]:
    """Return `cfg` without its loading options, if it names only registered parts.

    Args:
        imports: The modules that the run imported. They are only named to the user.
    """
    MODELS.import_from_location()
    name = str(cfg.get('type'))
    library, _, model = name.partition('.')
    parts = {**MODELS.parent.module_dict, **MODELS.module_dict}
    if library == 'timm':
        check_timm_name(model)
    elif library == 'mmpretrain':
        theirs = _mmpretrain_parts('backbones')
        _find(model, theirs, imports)
        # That import has also registered mmcv's norms and activations.
        parts |= MODELS.parent.module_dict | theirs | _mmpretrain_parts('utils')
        if 'model_name' in cfg:  # its wrapper of timm
            check_timm_name(cfg['model_name'])
    else:
        component = _find(name, parts, imports)
        if not (isinstance(component, type) and issubclass(component, Backbone)):
            raise UserError(f'The checkpoint names {name!r}, which is no backbone.')
    options = {key: value for key, value in cfg.items() if key != 'type'}
    return dict(_vet(options, parts, imports), type=name)


def check_timm_name(name: str) -> None:
    import timm

    # Other forms of a name make timm read a hub or a folder.
    if not re.fullmatch(r'[\w.-]+', name) or not timm.is_model(name):
        raise UserError(
            f'The checkpoint needs {name!r}, which is not registered in timm.'
        )


def _mmpretrain_parts(package: str) -> dict[str, Any]:
    prepare_mmpretrain()
    from mmpretrain.registry import MODELS as THEIRS

    THEIRS.import_from_location()
    home = f'mmpretrain.models.{package}.'
    return {
        n: c for n, c in THEIRS.module_dict.items() if c.__module__.startswith(home)
    }


def _find(name: Any, parts: Mapping[str, Any], imports: Sequence[str]) -> Any:
    if component := parts.get(str(name).removeprefix('selfsup.')):
        return component
    mend = 'Pass --import with the module that registers it'
    if imports:
        mend += f'; the run used {", ".join(map(repr, imports))}'
    raise UserError(f'The checkpoint needs {name!r}, which is not registered. {mend}.')


def _vet(value: Any, parts: Mapping[str, Any], imports: Sequence[str]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_vet(item, parts, imports) for item in value)
    if not isinstance(value, Mapping):
        return value
    if '_scope_' in value:
        raise UserError(
            "The checkpoint's backbone sets _scope_, which would import it."
        )
    for key in ('type', 'conv_type'):  # mmcv turns the second into the first
        if value.get(key) is not None:
            _find(value[key], parts, imports)
    return {
        key: _vet(item, parts, imports)
        for key, item in value.items()
        if not str(key).startswith(_LOADING_OPTIONS) or key == 'pretrained_window_sizes'
    }
