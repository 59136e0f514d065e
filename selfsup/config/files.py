"""Finding config files, and reading them with MMEngine."""

import ast
import tempfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from mmengine.config import Config

from selfsup.errors import UserError, check_choice, suggest

SHIPPED = Path(str(resources.files('selfsup'))) / 'configs'
_PREFIX = 'selfsup::'


def shipped_configs() -> list[str]:
    """Return the names of the built-in pretraining configs, such as `msn/vit_b`."""
    paths = SHIPPED.glob('[!_]*/*.py')
    return sorted(f'{path.parent.name}/{path.stem}' for path in paths)


def shipped_benchmarks(folder: str) -> dict[str, Path]:
    """Return the files in `configs/benchmarks/<folder>`, by name."""
    return {p.stem: p for p in sorted((SHIPPED / 'benchmarks' / folder).glob('*.py'))}


def find_config(config: str | Path) -> Path:
    """Return the path of a config, given its path or the name of a built-in one."""
    if Path(config).is_file():
        return Path(config)
    name = _short_name(config)
    if name in (names := shipped_configs()):
        return SHIPPED / f'{name}.py'
    if same_method := [each for each in names if each.startswith(f'{name}/')]:
        hint = f'Choose from: {", ".join(same_method)}.'
    elif Path(config).is_dir():
        hint = f'If it holds images, pass it as --data {config}.'
    else:
        hint = suggest(name, names, ['the names that `selfsup config` lists'])
    raise UserError(f'{config} is neither a file nor a shipped config. {hint}')


def find_benchmark(folder: str, config: str | Path, what: str) -> Path:
    """Return the path of a config, given its path or name in `benchmarks/<folder>`.

    Args:
        what: The kind of config, such as 'transfer config', for error messages.
    """
    if Path(config).is_file():
        return Path(config)
    name = _short_name(config).removeprefix(f'benchmarks/{folder}/')
    check_choice(what, name, shipped := shipped_benchmarks(folder))
    return shipped[name]


def _short_name(config: str | Path) -> str:
    name = str(config).removeprefix(_PREFIX).removeprefix('configs/')
    return name.removesuffix('.py')


def read_benchmark(folder: str, config: str | Path, what: str) -> dict[str, Any]:
    """Find a config with `find_benchmark`, and return its values."""
    return read_config(find_benchmark(folder, config, what))


def read_config(path: Path) -> dict[str, Any]:
    """Return a config file's values, merged with those of its `_base_` files.

    In `_base_`, `selfsup::FILE` refers to a built-in config.
    """
    try:
        with tempfile.TemporaryDirectory() as temp_dir:
            cfg = Config.fromfile(
                _with_prefix_resolved(path, Path(temp_dir)),
                import_custom_modules=False,
                # By default, MMEngine treats any config with an import as lazy.
                lazy_import=b'with read_base()' in path.read_bytes(),
            )
        return values_of(cfg)
    except Exception as error:  # A config is user code and can raise anything.
        raise UserError(f'Cannot read the config {path}: {error}') from error


def values_of(cfg: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Copy a config to plain dicts, without imports and names that start with `_`."""
    return {
        key: copy_containers(value)
        for key, value in cfg.items()
        if key[0] != '_'
        and (
            key == 'runner_type'
            or not isinstance(value, type | FunctionType | ModuleType)
        )
    }


def copy_containers(value: Any) -> Any:
    """Copy nested dicts, lists and tuples. Objects such as modules are not copied."""
    if isinstance(value, dict):
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_containers, value))
    return value


def _with_prefix_resolved(path: Path, temp_dir: Path) -> Path:
    """Return `path`, or a copy in `temp_dir` whose `_base_` has absolute paths.

    MMEngine resolves `package::` only for a fixed list of packages.
    """
    path = path.absolute()
    if path.suffix != '.py' or path.is_relative_to(SHIPPED) or not path.is_file():
        return path
    copy = Path(tempfile.mkdtemp(dir=temp_dir), path.name)
    Config._substitute_predefined_vars(str(path), str(copy))  # such as fileDirname
    Config._substitute_env_variables(str(copy), str(copy))
    text = copy.read_text(encoding='utf-8')
    node = next(filter(_is_base, ast.parse(text, path).body), None)
    if not isinstance(node, ast.Assign):
        return path
    names = eval(ast.unparse(node.value))  # as MMEngine does
    names = names if isinstance(names, list) else [names]
    bases = [_resolve_base(name, path.parent, temp_dir) for name in names]
    if bases == [name if '::' in name else str(path.parent / name) for name in names]:
        return path
    # Keep the number of lines, so that errors report the right line number.
    lines, first, last = text.split('\n'), node.lineno - 1, node.end_lineno or 0
    lines[first:last] = [f'_base_ = {bases!r}', *[''] * (last - first - 1)]
    copy.write_text('\n'.join(lines), encoding='utf-8')
    return copy


def _is_base(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == '_base_'


def _resolve_base(name: str, folder: Path, temp_dir: Path) -> str:
    if not name.startswith(_PREFIX):
        return (
            name
            if '::' in name
            else str(_with_prefix_resolved(folder / name, temp_dir))
        )
    path = SHIPPED / f'{_short_name(name)}.py'
    return str(path if path.is_file() else find_config(name))
