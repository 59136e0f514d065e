"""Vetting the backbone config in a checkpoint, which anyone may have written.

MMEngine's registries import and call any dotted name, so a name must be found among
the registered components before it reaches one.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from selfsup.environment import prepare_mmpretrain
from selfsup.errors import UserError, check_subclass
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
    name: Any = str(cfg.get('type'))
    library, _, model = name.partition('.')
    parts: dict[str, Any] = {}  # mmpretrain's, beside the registered ones
    if name == 'ModuleBackbone':
        raise UserError(
            "The checkpoint's backbone was a Python object, which a file cannot build. "
            'Pass one like it: selfsup.load(WEIGHTS, backbone=module).'
        )
    if library == 'timm':
        check_timm_name(model)
    elif library == 'mmpretrain':
        theirs = _mmpretrain_parts('backbones')
        if model not in theirs:
            _refuse(name, imports)
        parts = theirs | _mmpretrain_parts('utils')
        if 'model_name' in cfg:  # its wrapper of timm
            check_timm_name(cfg['model_name'])
    else:
        unregistered = _imported_backbones(Backbone).get(name)
        check_subclass(
            unregistered or _find(name, parts, imports), Backbone, 'selfsup.models'
        )
        name = unregistered or name
    options = {key: value for key, value in cfg.items() if key != 'type'}
    return dict(_vet(options, parts, imports), type=name)


def _imported_backbones(base: Any) -> dict[str, type]:
    """Return the subclasses that exist already, for a class that was given as `type`."""
    found: dict[str, type] = {}
    for kind in base.__subclasses__():
        found |= {f'{kind.__module__}.{kind.__qualname__}': kind}
        found |= _imported_backbones(kind)
    return found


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
    component = parts.get(str(name)) or MODELS.find_registered(str(name))
    return component or _refuse(name, imports)


def _refuse(name: Any, imports: Sequence[str]) -> NoReturn:
    fix = 'Pass --import with the module that registers it'
    if imports:
        fix += f'; the run used {", ".join(map(repr, imports))}'
    raise UserError(f'The checkpoint needs {name!r}, which is not registered. {fix}.')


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
