"""MMEngine's EMA hook, rewritten so that a run resumes exactly."""

from typing import Any

import torch
from mmengine.hooks import Hook
from torch import Tensor, nn

from selfsup.checkpoints.formats.selfsup import EMA_PREFIX
from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import UserError, check_count
from selfsup.models import Algorithm
from selfsup.registry import HOOKS, MODELS


class _Tensors(nn.Module):
    """Holds the tensors to average, so that MMEngine copies only those.

    They are the algorithm's parameters and persistent buffers, except those of frozen
    branches.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        frozen = [each for each in algorithm.branches() if each.frozen]
        skipped = {t for each in frozen for t in (*each.parameters(), *each.buffers())}
        self.names: list[str] = []
        for path, layer in algorithm.named_modules():
            for name, weight in layer.named_parameters(path, recurse=False):
                if weight not in skipped:
                    self.register_parameter(self._add(name), weight)
            for name, buffer in layer.named_buffers(path, recurse=False):
                is_saved = (
                    name.rpartition('.')[2] not in layer._non_persistent_buffers_set
                )
                if is_saved and buffer not in skipped:
                    self.register_buffer(self._add(name), buffer)

    def _add(self, name: str) -> str:
        self.names.append(name)
        return str(len(self.names) - 1)

    def by_name(self) -> dict[str, Tensor]:
        """Return the tensors by their names in the algorithm."""
        return {name: getattr(self, str(n)) for n, name in enumerate(self.names)}


@HOOKS.register_module()
class EMAHook(Hook):
    """Keeps a moving average of the weights, updated after each optimizer step.

    Validation uses the average, and so does a command that is given the checkpoint as
    WEIGHTS. A checkpoint holds both sets of weights: `--branch online` or `--branch
    teacher` selects the unaveraged ones. When training ends, the average is loaded into
    the algorithm.

    Args:
        ema_type: The name of one of MMEngine's averaged models.
        begin_iter: Before this step, the average is a copy of the weights.
        begin_epoch: Before this epoch, the average is a copy of the weights.
        strict_load: Raise an error when resuming from a checkpoint without an average.
        options: The options of `ema_type`, such as `momentum`. As in MMEngine,
            `momentum` is the weight of the new value, so it is 1 − τ.
    """

    def __init__(
        self,
        ema_type: str = 'ExponentialMovingAverage',
        begin_iter: int = 0,
        begin_epoch: int = 0,
        strict_load: bool = False,
        **options: Any,
    ) -> None:
        check_count('begin_iter', begin_iter, minimum=0)
        check_count('begin_epoch', begin_epoch, minimum=0)
        self.begin_iter, self.begin_epoch = begin_iter, begin_epoch
        self.strict_load = strict_load
        self._cfg = dict(options, type=ema_type)
        MODELS.build(dict(self._cfg, model=nn.Module()))  # Check the options early.
        self._is_swapped = self._has_trained = False

    def before_run(self, runner: SelfSupRunner) -> None:
        if runner.cfg.fsdp and runner.distributed:
            raise UserError(
                'EMAHook is not supported with fsdp=True. Remove the hook, or set '
                'fsdp=False.'
            )
        if not self._has_trained:
            self._weights = _Tensors(runner.algorithm.to(runner.device))
            self.ema_model = MODELS.build(dict(self._cfg, model=self._weights))
            self._averages = self.ema_model.module.by_name()

    def after_train_iter(self, runner: SelfSupRunner, **step: Any) -> None:
        if runner.train_loop.skips_in_a_row:
            return
        if runner.iter + 1 < self.begin_iter or runner.epoch + 1 < self.begin_epoch:
            self._copy_from(self._weights.by_name())
        else:
            self.ema_model.update_parameters(self._weights)

    @torch.no_grad()
    def _copy_from(self, values: dict[str, Tensor]) -> None:
        for name, average in self._averages.items():
            average.copy_(values[name])

    @torch.no_grad()
    def _use_average(self, enabled: bool) -> None:
        """Swap the weights and their averages, unless they are already as requested."""
        if enabled == self._is_swapped:
            return
        for name, weight in self._weights.by_name().items():
            previous = weight.clone()
            weight.copy_(self._averages[name])
            self._averages[name].copy_(previous)
        self._is_swapped = enabled

    def before_val(self, runner: SelfSupRunner) -> None:
        self._use_average(True)

    def after_val_epoch(self, runner: SelfSupRunner, metrics: Any = None) -> None:
        self._use_average(self._has_trained)

    before_test, after_test_epoch = before_val, after_val_epoch

    def after_run(self, runner: SelfSupRunner) -> None:
        self._has_trained = self._has_trained or runner.mode == 'train'
        self._use_average(self._has_trained)

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        weights, averages = self._weights.by_name(), self._averages
        if self._is_swapped:
            weights, averages = averages, weights
        state, encoder = checkpoint['state_dict'], checkpoint['encoder']
        averaged = state | {name: each.detach() for name, each in averages.items()}
        state.update({name: each.detach() for name, each in weights.items()})
        prefix = encoder['branches'][encoder['default_branch']]
        names = {*averages, *(name for name in state if name.startswith(prefix))}
        state.update({EMA_PREFIX + name: averaged[name] for name in sorted(names)})
        encoder['branches']['ema'] = EMA_PREFIX + prefix
        encoder['default_branch'] = 'ema'
        checkpoint['ema_steps'] = int(self.ema_model.steps)

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        if 'ema_steps' not in checkpoint and self.strict_load:
            raise UserError(
                'EMAHook has strict_load=True, but the checkpoint was saved without an '
                'EMAHook. Set strict_load=False to start the average from its weights.'
            )
        prefix = EMA_PREFIX if 'ema_steps' in checkpoint else ''
        state = checkpoint['state_dict']
        self._copy_from({name: state[prefix + name] for name in self._averages})
        self.ema_model.steps.fill_(checkpoint.get('ema_steps', 0))
