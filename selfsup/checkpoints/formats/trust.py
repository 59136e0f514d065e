"""Validate the backbone config in a checkpoint, which is untrusted input.

MMEngine's registries import and call any dotted name. So every name is looked up among
the registered components before it is passed to a registry.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from selfsup.environment import prepare_mmpretrain
from selfsup.errors import UserError, check_subclass
from selfsup.models.backbones import Backbone
from selfsup.registry import MODELS

# These options read or download other files. The checkpoint already has the weights.
_LOADING_OPTIONS = ('init_cfg', 'pretrained', 'checkpoint_path', 'cache_dir')


def check_backbone_config(
    cfg: Mapping[str, Any], imports: Sequence[str]
) -> dict[str, Any]:
    """Check that `cfg` names only registered components.

    Args:
        imports: The modules that the run imported. They appear in error messages, and
            are never imported here.

    Returns:
        A copy of `cfg` without the options that load weights.
    """
    name: Any = str(cfg.get('type'))
    library, _, model = name.partition('.')
    parts: dict[str, Any] = {}  # mmpretrain components that are also allowed
    if name == 'ModuleBackbone':
        raise UserError(
            "The checkpoint's backbone was passed as a Python object, so it cannot be "
            'rebuilt from the file. Pass a module with the same architecture: '
            'selfsup.load(WEIGHTS, backbone=module).'
        )
    if library == 'timm':
        check_timm_name(model)
    elif library == 'mmpretrain':
        backbones = _mmpretrain_parts('backbones')
        if model not in backbones:
            _raise_unregistered(name, imports)
        parts = backbones | _mmpretrain_parts('utils')
        if 'model_name' in cfg:  # mmpretrain's wrapper for timm models
            check_timm_name(cfg['model_name'])
    else:
        unregistered = _imported_backbones(Backbone).get(name)
        check_subclass(
            unregistered or _find_component(name, parts, imports),
            Backbone,
            'selfsup.models',
        )
        name = unregistered or name
    options = {key: value for key, value in cfg.items() if key != 'type'}
    return dict(_sanitize(options, parts, imports), type=name)


def check_component_config(
    cfg: Mapping[str, Any], base: type, imports: Sequence[str]
) -> dict[str, Any]:
    """Like `check_backbone_config`, for any registered subclass of `base`."""
    check_subclass(_find_component(cfg.get('type'), {}, imports), base, base.__module__)
    return _sanitize(cfg, {}, imports)


def _imported_backbones(base: Any) -> dict[str, type]:
    """Return the imported subclasses of `base`, by their dotted names.

    This finds an unregistered backbone whose class was passed directly as `type`.
    """
    found: dict[str, type] = {}
    for subclass in base.__subclasses__():
        found |= {f'{subclass.__module__}.{subclass.__qualname__}': subclass}
        found |= _imported_backbones(subclass)
    return found


def check_timm_name(name: str) -> None:
    """Raise `UserError` unless `name` is a model that is registered in timm."""
    import timm

    # Names in other forms make timm read from a hub or a local folder.
    if not re.fullmatch(r'[\w.-]+', name) or not timm.is_model(name):
        raise UserError(
            f'The checkpoint needs {name!r}, which is not registered in timm.'
        )


def _mmpretrain_parts(package: str) -> dict[str, Any]:
    """Return the registered classes in `mmpretrain.models.<package>`, by name.

    Their registered subclasses are included, such as the backbones of the
    self-supervised methods.
    """
    prepare_mmpretrain()
    from mmpretrain.registry import MODELS as MMPRETRAIN_MODELS

    MMPRETRAIN_MODELS.import_from_location()
    prefix = f'mmpretrain.models.{package}.'
    return {
        n: c
        for n, c in MMPRETRAIN_MODELS.module_dict.items()
        if any(
            base.__module__.startswith(prefix) for base in getattr(c, '__mro__', [c])
        )
    }


def _find_component(name: Any, parts: Mapping[str, Any], imports: Sequence[str]) -> Any:
    component = parts.get(str(name)) or MODELS.find_registered(str(name))
    return component or _raise_unregistered(name, imports)


def _raise_unregistered(name: Any, imports: Sequence[str]) -> NoReturn:
    fix = 'Pass --import with the module that registers it'
    if imports:
        fix += f'; the run used {", ".join(map(repr, imports))}'
    raise UserError(f'The checkpoint needs {name!r}, which is not registered. {fix}.')


def _sanitize(value: Any, parts: Mapping[str, Any], imports: Sequence[str]) -> Any:
    """Recursively check the types in a config value, and drop its loading options."""
    if isinstance(value, list | tuple):
        return type(value)(_sanitize(item, parts, imports) for item in value)
    if not isinstance(value, Mapping):
        return value
    if '_scope_' in value:
        raise UserError(
            "The checkpoint's backbone sets _scope_. This is not allowed, because it "
            'would import the package that it names.'
        )
    for key in ('type', 'conv_type'):  # mmcv uses `conv_type` as a `type`.
        if value.get(key) is not None:
            _find_component(value[key], parts, imports)
    return {
        key: _sanitize(item, parts, imports)
        for key, item in value.items()
        if not str(key).startswith(_LOADING_OPTIONS) or key == 'pretrained_window_sizes'
    }
