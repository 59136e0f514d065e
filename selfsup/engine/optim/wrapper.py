"""An optimizer with its schedules, clipping and loss scale."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from selfsup.distributed.fsdp import (
    copy_with_layout,
    full_tensor,
    is_sharded,
    local_tensors,
)
from selfsup.engine.optim.groups import param_groups
from selfsup.engine.optim.scaling import LrScaling
from selfsup.engine.optim.schedulers import build_schedules
from selfsup.errors import UserError, check_positive, check_range
from selfsup.ops.schedules import Progress
from selfsup.registry import OPTIMIZERS, find_component

_MULTIPLIERS = {'lr': 'lr_mult', 'weight_decay': 'decay_mult'}


class LossScale:
    """fp16's dynamic loss scale, with torch's defaults.

    It lives on the host, which learns of an overflow anyway; `GradScaler` would read
    the device a second time in each step.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.value = 2.0**16 if enabled else 1.0
        self.good_steps = 0

    def update(self, finite: bool) -> None:
        if not self.enabled:
            return
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.value /= 2
        elif self.good_steps % 2000 == 0:
            self.value *= 2


class ScheduledOptimWrapper(OptimWrapper):
    """Sets each group to base value × schedule × multiplier before each step.

    Args:
        param_scheduler: That of the config.
        start: The progress at the start of the run, which gives its length.
        scaling: What `batch_size` makes of the optimizer's `lr`.
        precision: The run's. In fp16 the loss is scaled.
        param_rules: The options of each `ParamRule`.
        max_grad_norm: Clip the joint norm of the groups that take part.
        clip_each: Clip each tensor's own norm instead, as DINO does.
        layer_decay: A factor on the learning rate for each block below the head.
        paramwise_cfg: MMEngine's. It overrides the `param_rules`.
    """

    def __init__(
        self,
        model: nn.Module,
        param_scheduler: Any,
        start: Progress,
        scaling: LrScaling,
        batch_size: int,
        precision: str,
        optimizer: Mapping[str, Any],
        param_rules: Sequence[Mapping[str, Any]] = (),
        max_grad_norm: float | None = None,
        clip_each: bool = False,
        layer_decay: float = 1.0,
        paramwise_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        check_range('layer_decay', layer_decay, 0, 1)
        if 'type' not in optimizer:
            raise UserError("The optimizer needs a 'type'.")
        defaults: dict[str, Any] = dict(
            params=param_groups(model, param_rules, layer_decay, paramwise_cfg)
        )
        factory = find_component(OPTIMIZERS, optimizer['type'])
        # Of the fused kernels, only Adam's take shards.
        sharded = any(map(is_sharded, model.parameters()))
        fused = not sharded or factory in (torch.optim.Adam, torch.optim.AdamW)
        offered = dict(fused=fused or None, precision=precision)
        taken = inspect.signature(factory).parameters
        defaults |= {key: value for key, value in offered.items() if key in taken}
        super().__init__(OPTIMIZERS.build(optimizer, default_args=defaults))
        self.base_param_settings = None  # MMEngine's extra group for its schedulers

        self.base = {'weight_decay': 0.0, **self.defaults}
        self.base['lr'] *= scaling.factor(batch_size)
        warms_up = batch_size >= scaling.warmup_from_batch_size
        self.schedules = build_schedules(param_scheduler, self.base, start, warms_up)
        if max_grad_norm is not None:
            check_positive('max_grad_norm', max_grad_norm)
        self.max_grad_norm, self.clip_each = max_grad_norm, clip_each
        self.loss_scale = LossScale(precision == 'fp16')

    def set_progress(self, progress: Progress) -> dict[str, float]:
        """Set the groups for the next update, and return the common values."""
        values = self.schedules(progress)
        for group in self.param_groups:
            group.update(values)
            for key, multiplier in _MULTIPLIERS.items():
                group[key] = values[key] * group[multiplier]
            if group['fixed_lr']:
                group['lr'] = self.base['lr'] * group['lr_mult']
            group['frozen'] = progress.updates < progress.opening(
                group['frozen_epochs']
            )
        if 'betas' in values:
            values['momentum'] = values.pop('betas')[0]
        return values

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        # On CUDA, autograd would recompute chunks on a thread of its own. That has
        # another thread count and other Dynamo settings, and so would run other graphs.
        with torch.autograd.set_multithreading_enabled(False):
            (loss * self.loss_scale.value).backward(**kwargs)

    def prepare_gradients(self) -> Tensor:
        """Unscale and clip, and return the norm of all gradients before clipping."""
        clipped, free = (
            [
                parameter
                for group in self.param_groups
                for parameter in group['params']
                if group['clip'] == clip and parameter.grad is not None
            ]
            for clip in (True, False)
        )
        if self.loss_scale.enabled:
            torch._foreach_div_([p.grad for p in clipped + free], self.loss_scale.value)
        norms = [
            full_tensor(get_total_norm([p.grad for p in x])) for x in (clipped, free)
        ]
        if self.max_grad_norm and self.clip_each:
            gradients = [p.grad for p in clipped]
            each = torch.stack([*map(full_tensor, torch._foreach_norm(gradients))])
            factors = (self.max_grad_norm / (each + 1e-6)).clamp(max=1)
            torch._foreach_mul_(local_tensors(gradients), factors.unbind())
        elif self.max_grad_norm and clipped:
            factor = (self.max_grad_norm / (norms[0] + 1e-6)).clamp(max=1)
            torch._foreach_mul_(local_tensors([p.grad for p in clipped]), factor)
        return (norms[0].square() + norms[1].square()).sqrt()

    def step(self, **kwargs: Any) -> None:
        for group in self.param_groups:
            for parameter in group['params'] if group['frozen'] else ():
                parameter.grad = None  # so that it does not decay or gather momentum
        self.optimizer.step(**kwargs)

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        if self.loss_scale.enabled:
            state['loss_scale'] = [self.loss_scale.value, self.loss_scale.good_steps]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy the state, since keeping its tensors would keep their pruned file."""
        weights = [p for group in self.param_groups for p in group['params']]

        def copied(like: Tensor, value: Any) -> Any:
            fits = (
                isinstance(value, Tensor) and value.ndim and value.shape == like.shape
            )
            return copy_with_layout(like, value) if fits else copy.deepcopy(value)

        state = {
            number: {key: copied(weights[number], value) for key, value in own.items()}
            for number, own in state_dict['state'].items()
        }
        # The kernel is this start's choice.
        pairs = zip(state_dict['param_groups'], self.param_groups, strict=True)
        groups = [dict(saved, fused=own.get('fused')) for saved, own in pairs]
        self.optimizer.load_state_dict(dict(state=state, param_groups=groups))
        if self.loss_scale.enabled and 'loss_scale' in state_dict:
            self.loss_scale.value, self.loss_scale.good_steps = state_dict['loss_scale']
