"""Train an mmdet or mmseg config on an exported backbone. It does not need selfsup.

The backbone's options and normalisation come from the exported file. The weights are
loaded strictly, because MMEngine's `Pretrained` init only logs mismatched keys.
"""

import argparse
import ast
import os

import torch
from mmengine.config import Config, DictAction
from mmengine.hooks import Hook
from mmengine.runner import Runner


class LoadStrictHook(Hook):
    """Loads `state` into the backbone before training. Mismatched keys raise."""

    priority = 'HIGHEST'

    def __init__(self, state: dict) -> None:
        self.state = state

    def before_train(self, runner: Runner) -> None:
        if runner.iter == 0:  # A resumed run has its own weights.
            getattr(runner.model, 'module', runner.model).backbone.load_state_dict(
                self.state
            )
            runner.logger.info(f'Loaded all {len(self.state)} tensors of the backbone.')


def main() -> None:
    """Apply the export's settings to the config, and train."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('config')
    parser.add_argument('export', help='from `selfsup convert --to mmdet` or mmseg')
    parser.add_argument('--work-dir', required=True)
    parser.add_argument('--resume', action='store_true')
    parser.add_argument('--cfg-options', nargs='+', action=DictAction, default={})
    args = parser.parse_args()

    export = torch.load(args.export, weights_only=True)
    pairs = (line.split(' = ', 1) for line in export['meta']['cfg'].splitlines())
    stored = {key: ast.literal_eval(value) for key, value in pairs}
    cfg, backbone = Config.fromfile(args.config), stored['model']['backbone']
    if backbone['type'] != cfg.model.backbone.type:
        parser.error(
            f'The config takes a {cfg.model.backbone.type}, not a {backbone["type"]}.'
        )
    cfg.model.backbone.update(backbone, init_cfg=None)
    cfg.model.data_preprocessor.update(stored['data_preprocessor'])
    cfg.merge_from_dict(args.cfg_options)
    cfg.work_dir, cfg.resume = args.work_dir, args.resume
    cfg.launcher = 'pytorch' if 'WORLD_SIZE' in os.environ else 'none'
    runner = Runner.from_cfg(cfg)
    runner.register_hook(LoadStrictHook(export['state_dict']))
    runner.train()


if __name__ == '__main__':
    main()
