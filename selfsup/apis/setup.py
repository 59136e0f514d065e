"""Building a runner from the arguments of `train`, `test` and `check`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from selfsup.checkpoints.weights import Weights
from selfsup.config import ConfigLike, custom_imports, import_modules, load_config
from selfsup.config.load import DATA_ROOT, changed_config
from selfsup.datasets.sources.in_memory import as_data, is_source_list
from selfsup.engine import SelfSupRunner
from selfsup.errors import UserError, check_subclass
from selfsup.registry import RUNNERS, find_component
from selfsup.sizes import Size


def build_runner(
    config: ConfigLike,
    cfg_options: Mapping[str, Any] | None,
    imports: Sequence[str],
    *,
    data: Any = None,
    val_data: Any = None,
    work_dir: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    image_size: Size | str | None = None,
    precision: str | None = None,
    seed: int | None = None,
    init: Weights | None = None,
    teacher: Weights | None = None,
    resume: bool | str | Path | None = None,
) -> SelfSupRunner:
    """Load `config` and build its runner. See `selfsup.train` for the arguments.

    The keyword arguments that are not None override `cfg_options`.
    """
    named = {
        DATA_ROOT: absolute_data(data, 'data'),
        'default_hooks.monitor.val_data': absolute_data(val_data, 'val_data'),
        'init': str(init) if isinstance(init, Path) else init,
        'train_dataloader.batch_size': batch_size,
        'train_cfg.max_epochs': epochs,
        'optim_wrapper.optimizer.lr': lr,
        'image_size': image_size,
        'randomness.seed': seed,
        'precision': precision,
        'work_dir': work_dir and str(work_dir),
        # In a config, True would resume from `load_from` if that is set.
        'resume': 'auto' if resume is True else resume,
    }
    given = {key: value for key, value in named.items() if value is not None}
    import_modules(imports)
    cfg = load_config(config, cfg_options, given)
    if teacher is not None:
        if not (isinstance(cfg.model, Mapping) and 'teacher' in cfg.model):
            raise UserError(
                'This config has no model.teacher, so it takes no --teacher. Use '
                'distill/adapt, distill/resnet18 or distill/tiny.'
            )
        weights = str(teacher) if isinstance(teacher, Path) else teacher
        cfg = changed_config(cfg, {'model.teacher.weights': weights})
    if imports:
        cfg.custom_imports = dict(imports=[*custom_imports(cfg), *imports])
    runner_class = find_component(RUNNERS, cfg.runner_type)
    check_subclass(runner_class, SelfSupRunner, 'selfsup.engine')
    return runner_class(cfg, cfg_options)


def absolute_data(data: Any, name: str) -> Any:
    """Return a path as an absolute path, or wrap a Python object as a dataset.

    An absolute path lets `report` find the data from any folder. `name` is the
    argument's name, for error messages.
    """
    if isinstance(data, str | Path) and data:
        return str(Path(data).expanduser().absolute())
    if is_source_list(data):
        return [absolute_data(each, name) for each in data]
    return as_data(data, name)
