"""From the arguments of `train` and `check` to a runner."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from selfsup.checkpoints.formats.selfsup import read_checkpoint, restore_encoder
from selfsup.checkpoints.input_adaptation import (
    adapt_to_images,
    options_for,
    options_from,
)
from selfsup.checkpoints.weights import read_weights
from selfsup.config.load import (
    check_backbone,
    custom_imports,
    find_config,
    import_modules,
    load_config,
)
from selfsup.datasets.sources.build import open_dataset
from selfsup.engine import SelfSupRunner
from selfsup.errors import UserError
from selfsup.fileio import check_work_dir
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

_ROOT = 'train_dataloader.dataset.root'
_DATA_ROOT = 'train_dataloader.dataset.data_root'


def _absolute(path: str | Path) -> str:
    """Name data so that `selfsup report` finds it from any folder."""
    return str(Path(path).expanduser().absolute())


class Setup:
    """A config with its options. The named arguments override the others."""

    def __init__(
        self,
        config: str | Path,
        cfg_options: Mapping[str, Any] | None,
        imports: Sequence[str],
        *,
        data: str | Path | None = None,
        val_data: str | Path | None = None,
        work_dir: str | Path | None = None,
        epochs: float | None = None,
        batch_size: int | None = None,
        precision: str | None = None,
        seed: int | None = None,
        init: str | Path | None = None,
    ) -> None:
        named = {
            _ROOT: data and _absolute(data),
            'default_hooks.monitor.val_data': val_data and _absolute(val_data),
            'init': init and str(init),
            'train_dataloader.batch_size': batch_size,
            'train_cfg.max_epochs': epochs,
            'randomness.seed': seed,
            'precision': precision,
            'work_dir': work_dir and str(work_dir),
        }
        given = {key: value for key, value in named.items() if value is not None}
        self._config, self._imports = config, imports
        self._options = {**(cfg_options or {}), **given}
        import_modules(imports)
        self._cfg = cfg = load_config(config, self._options)
        if not cfg.get('init'):
            check_backbone(cfg)
        path = find_config(config).resolve()
        default = f'work_dirs/{path.parent.name}_{path.stem}'
        self.work_dir = Path(cfg.get('work_dir') or default).expanduser()
        dataset = cfg.train_dataloader.get('dataset', {})
        if dataset.get('data_root'):  # It is the user's, and a `root` is inherited.
            data_root = self._options.pop(_ROOT, dataset.data_root)
            self._options |= {_ROOT: None, _DATA_ROOT: data_root}
            self._cfg = cfg = load_config(config, self._options)
            dataset = cfg.train_dataloader.dataset
        root = dataset.get('data_root') or dataset.get('root')
        monitor = cfg.default_hooks.get('monitor') or {}
        self.inputs = (root, monitor.get('val_data'))
        check_work_dir(self.work_dir, self.inputs)
        if root is not None and not (root and Path(root).expanduser().exists()):
            raise UserError(
                f'There is no data at {root!r}. Pass --data with a folder of images.'
            )

    def runner(self, device: torch.device, last: Path | None) -> SelfSupRunner:
        """Build the run, or its continuation from `last`. All ranks call it."""
        cfg, start = self._cfg, None
        images = open_dataset(cfg.train_dataloader.get('dataset'))
        # A resumed run has its backbone and its statistics; their sources may be gone.
        if cfg.get('init'):
            if last:
                start = restore_encoder(read_checkpoint(last), None, last)
            else:
                start = adapt_to_images(read_weights(cfg.init), images, cfg.preprocess)
            adopted = _adopted(start, cfg)
        elif last:
            adopted = options_from(cfg, read_checkpoint(last)['config']['preprocess'])
        else:
            adopted = options_for(cfg, images)
        if adopted:
            cfg = load_config(self._config, adopted, self._options)
        if self._imports:
            cfg.custom_imports = dict(imports=[*custom_imports(cfg), *self._imports])
        cfg.work_dir = str(self.work_dir)
        return SelfSupRunner(cfg, device, last, start, images)


def _adopted(start: Encoder, cfg: Config) -> dict[str, Any]:
    """Return the options that give a config the backbone and statistics of `start`."""
    own = cfg.model.get('backbone') or {}
    backbone = start.config_with(own.get('drop_path_rate'))
    view, keys = start.preprocessing, ['mean', 'std', 'value_range']
    if 'mean' not in cfg.preprocess:  # The config leaves the images to the weights.
        usual = asdict(Preprocess())
        open_keys = usual.keys() - cfg.preprocess.keys()
        keys += sorted(key for key in open_keys if getattr(view, key) != usual[key])
    return {
        'model.backbone': dict(backbone, _delete_=True),
        'preprocess': {key: getattr(view, key) for key in keys},
    }
