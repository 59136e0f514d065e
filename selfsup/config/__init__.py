"""Finding, loading and checking configs."""

from selfsup.config.files import (
    find_config,
    read_benchmark,
    read_config,
    shipped_benchmarks,
    shipped_configs,
    values_of,
)
from selfsup.config.load import (
    ConfigLike,
    check_backbone,
    custom_imports,
    import_modules,
    load_config,
    load_transfer_config,
    with_defaults,
)
from selfsup.config.merge import apply_options
from selfsup.config.stored import StoredConfig
from selfsup.config.type_names import storable

__all__ = [
    'ConfigLike',
    'StoredConfig',
    'apply_options',
    'check_backbone',
    'custom_imports',
    'find_config',
    'import_modules',
    'load_config',
    'load_transfer_config',
    'read_benchmark',
    'read_config',
    'shipped_benchmarks',
    'shipped_configs',
    'storable',
    'values_of',
    'with_defaults',
]
