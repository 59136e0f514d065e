"""The registries of the `selfsup` scope.

MMEngine finds a scope by importing `<scope>.registry`, so keep this file's name.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from mmengine import registry as root
from mmengine.registry import DefaultScope, Registry

from selfsup.environment import prepare_mmpretrain
from selfsup.errors import UserError, construct, suggest


class LazyRegistry(Registry):
    """A registry that imports its locations one at a time, until it finds a name.

    MMEngine's `Registry` imports all locations at once, so every command would wait for
    libraries that only `selfsup transfer` needs. Listing the registry still imports all
    of them.

    Args:
        parent: MMEngine's root registry, or a name if MMEngine has no such registry.
        locations: The modules that register components, in import order.
    """

    def __init__(self, parent: Registry | str, *locations: str) -> None:
        if isinstance(parent, str):  # a kind of component that MMEngine does not have
            super().__init__(parent, _build, scope='selfsup')
        else:
            super().__init__(parent.name, _build, parent, scope='selfsup')
        self._lazy_locations = locations

    def get(self, key: str) -> Any:
        scope, name = self.split_scope_key(key)
        if scope in (None, self.scope):
            self.find_registered(name)
        return super().get(key)

    @property
    def module_dict(self) -> dict[str, Any]:
        for location in self._lazy_locations:
            import_module(location)
        return self._module_dict

    def __len__(self) -> int:
        return len(self.module_dict)

    def __repr__(self) -> str:
        return super().__repr__() if self.module_dict else f'Registry of {self.name}'

    def name_of(self, kind: type) -> str | None:
        """Return the config `type` that builds the class `kind`, or None."""
        inherited = {} if self.parent is None else self.parent.module_dict
        for name, known in [*self._module_dict.items(), *inherited.items()]:
            if known is kind:
                return (
                    name if self.find_registered(name) is kind else f'mmengine.{name}'
                )
        return None

    def find_registered(self, name: str) -> Any:
        """Return the component registered as `name` here or in MMEngine, or None.

        Use it for names read from a checkpoint: unlike `get`, it never imports a dotted
        name.
        """
        name = name.removeprefix('selfsup.')
        if not name.isidentifier():
            return None
        for location in self._lazy_locations:
            if name not in self._module_dict:
                import_module(location)
        inherited = {} if self.parent is None else self.parent.module_dict
        return self._module_dict.get(name) or inherited.get(name)


def qualified_type(cfg: Mapping[str, Any]) -> Any:
    """Return a config's `type`, with any `_scope_` as its prefix."""
    name, scope = cfg.get('type'), cfg.get('_scope_')
    if not isinstance(name, str):
        return name
    if scope and '.' not in name:
        name = f'{scope}.{name}'
    return name.removeprefix('selfsup.') if name.count('.') == 1 else name


def find_component(registry: Registry, name: object) -> Callable[..., Any]:
    """Return the class registered as `name`. A class is returned unchanged.

    Raises:
        UserError: If `name` is not registered. The message suggests known names.
    """
    if isinstance(name, type):
        return name
    if str(name).startswith('mmpretrain.'):
        prepare_mmpretrain()
    try:
        component = registry.get(name)
    except (AttributeError, ImportError, RuntimeError, TypeError):
        component = None
    if not callable(component):
        inherited = {} if registry.parent is None else registry.parent.module_dict
        own = registry.module_dict
        raise UserError(
            f'No {registry.name} is registered as {name!r}. '
            f'{suggest(name, inherited | own, usual=own)} For a custom component, '
            'list its module in custom_imports or pass --import MODULE.'
        )
    return component


def _build(
    cfg: Any, registry: Registry, default_args: Mapping[str, Any] | None = None
) -> Any:
    """Build a component from a config dict. A built component is returned as is."""
    if cfg is None or isinstance(cfg, str | int | float | list | tuple | type):
        raise UserError(f'A {registry.name} must be a dict(type=...), not {cfg!r}.')
    if not isinstance(cfg, Mapping):
        return cfg
    options = {**(default_args or {}), **cfg}
    if 'type' not in options:
        raise UserError(f"The {registry.name} {dict(cfg)} needs a 'type'.")
    component = find_component(registry, name := qualified_type(options))
    options = {key: options[key] for key in options if key not in ('type', '_scope_')}
    # mmpretrain's components look up their submodules in the default scope.
    scope = 'mmpretrain' if component.__module__.startswith('mmpretrain.') else None
    with DefaultScope.overwrite_default_scope(scope):
        return construct(component, options, getattr(name, '__name__', name))


MODELS = LazyRegistry(
    root.MODELS,
    'selfsup.models',
    'selfsup.checkpoints.frozen_encoder',
    'selfsup.evaluation.transfer.models',
)
DATASETS = LazyRegistry(root.DATASETS, 'selfsup.datasets')
DATA_SAMPLERS = LazyRegistry(root.DATA_SAMPLERS, 'selfsup.datasets')
TRANSFORMS = LazyRegistry(root.TRANSFORMS, 'selfsup.transforms')
MASK_GENERATORS = LazyRegistry('mask generator', 'selfsup.transforms')
OPTIMIZERS = LazyRegistry(root.OPTIMIZERS, 'selfsup.engine.optim')
PARAM_SCHEDULERS = LazyRegistry(root.PARAM_SCHEDULERS)
HOOKS = LazyRegistry(root.HOOKS, 'selfsup.engine.hooks')
RUNNERS = LazyRegistry(root.RUNNERS, 'selfsup.engine.runner')
METRICS = LazyRegistry(root.METRICS)
PROTOCOLS = LazyRegistry('protocol', 'selfsup.evaluation.protocols')
VISUALIZERS = LazyRegistry(root.VISUALIZERS, 'mmengine.visualization')
VISBACKENDS = LazyRegistry(root.VISBACKENDS, 'mmengine.visualization')

# Scheduler and runner configs have special rules, so use MMEngine's build functions.
PARAM_SCHEDULERS.build_func = root.PARAM_SCHEDULERS.build_func
RUNNERS.build_func = root.RUNNERS.build_func
