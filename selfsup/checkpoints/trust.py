"""Vetting the backbone config in a checkpoint, which anyone may have written.

MMEngine's registries import and call any dotted name, so a name must be found among
the registered components before it reaches one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from selfsup.errors import UserError
from selfsup.models.backbones import Backbone
from selfsup.registry import MODELS

# Options that would read other files or download; the checkpoint has the weights.
_LOADING_OPTIONS = ('init_cfg', 'pretrained', 'checkpoint_path')


def vet_backbone(cfg: Mapping[str, Any], imports: Sequence[str]) -> dict[str, Any]:
    """Return `cfg` without its loading options, if it names only registered parts.

    Args:
        imports: The modules that the run imported. They are only named to the user.
    """
    MODELS.import_from_location()
    component = _registered(cfg.get('type'), imports)
    if not (isinstance(component, type) and issubclass(component, Backbone)):
        raise UserError(f'The checkpoint names {cfg["type"]!r}, which is no backbone.')
    return _vet(cfg, imports)


def _registered(name: Any, imports: Sequence[str]) -> Any:
    bare = str(name).removeprefix('selfsup.')
    for registry in (MODELS, MODELS.parent):
        if bare in registry.module_dict:
            return registry.module_dict[bare]
    mend = 'Pass --import with the module that registers it'
    if imports:
        mend += f'; the run used {", ".join(map(repr, imports))}'
    raise UserError(f'The checkpoint needs {name!r}, which is not registered. {mend}.')


def _vet(value: Any, imports: Sequence[str]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_vet(item, imports) for item in value)
    if not isinstance(value, Mapping):
        return value
    if '_scope_' in value:
        raise UserError(
            "The checkpoint's backbone sets _scope_, which would import it."
        )
    if 'type' in value:
        _registered(value['type'], imports)
    return {k: _vet(v, imports) for k, v in value.items() if k not in _LOADING_OPTIONS}
