"""The optimizer wrapper: schedules, gradient clipping and loss scaling."""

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
    """Dynamic loss scaling for fp16, with the defaults of torch's `GradScaler`.

    The scale is kept on the host, because the training loop detects overflows there
    anyway. `GradScaler` would add a second device synchronisation to each step.

    Attributes:
        value: The current scale. It stays 1 if scaling is disabled.
        good_steps: The number of steps since the last overflow.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.value = 2.0**16 if enabled else 1.0
        self.good_steps = 0

    def update(self, finite: bool) -> None:
        """Halve the scale on overflow, and double it every 2000 steps without one."""
        if not self.enabled:
            return
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.value = max(1.0, self.value / 2)
        elif self.good_steps % 2000 == 0:
            self.value *= 2


class ScheduledOptimWrapper(OptimWrapper):
    """Sets each group's settings to base value × schedule × multiplier at each step.

    Args:
        param_scheduler: The config's `param_scheduler`.
        start: The progress at the start of the run, which holds the run's length.
        scaling: How the optimizer's `lr` scales with `batch_size`.
        batch_size: The global batch size.
        precision: The precision of the run. In fp16 the loss is scaled.
        optimizer: The optimizer's config.
        param_rules: The options of each `ParamRule`.
        max_grad_norm: The limit on the total gradient norm of the groups with
            `clip=True`.
        clip_each: Apply that limit to each tensor's own norm instead, as DINO does.
        layer_decay: The learning rate is multiplied by this once for each block below
            the head.
        paramwise_cfg: As in MMEngine. It overrides `param_rules`.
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
        # Only the fused kernels of Adam and AdamW support sharded parameters.
        sharded = any(map(is_sharded, model.parameters()))
        fused = not sharded or factory in (torch.optim.Adam, torch.optim.AdamW)
        optional = dict(fused=fused or None, precision=precision)
        accepted = inspect.signature(factory).parameters
        defaults |= {key: value for key, value in optional.items() if key in accepted}
        super().__init__(OPTIMIZERS.build(optimizer, default_args=defaults))
        # Remove the extra parameter group that MMEngine adds for its schedulers.
        self.base_param_settings = None

        self.base = {'weight_decay': 0.0, **self.defaults}
        self.base['lr'] *= scaling.factor(batch_size)
        warms_up = batch_size >= scaling.warmup_from_batch_size
        self.schedules = build_schedules(param_scheduler, self.base, start, warms_up)
        if max_grad_norm is not None:
            check_positive('max_grad_norm', max_grad_norm)
        self.max_grad_norm, self.clip_each = max_grad_norm, clip_each
        self.loss_scale = LossScale(precision == 'fp16')

    def set_progress(self, progress: Progress) -> dict[str, float]:
        """Set each group's settings for the next update.

        Returns:
            The scheduled values before the groups' multipliers, for logging.
        """
        values = self.schedules(progress)
        for group in self.param_groups:
            group.update(values)
            for key, multiplier in _MULTIPLIERS.items():
                group[key] = values[key] * group[multiplier]
            if group['fixed_lr']:
                group['lr'] = self.base['lr'] * group['lr_mult']
            group['frozen'] = progress.updates < progress.initial_steps(
                group['frozen_epochs']
            )
        if 'betas' in values:
            values['momentum'] = values.pop('betas')[0]
        return values

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Backpropagate `loss`, multiplied by the loss scale."""
        # On CUDA, autograd would recompute chunks in its own thread. That thread has a
        # different thread count and Dynamo config, so it would run different graphs.
        with torch.autograd.set_multithreading_enabled(False):
            (loss * self.loss_scale.value).backward(**kwargs)

    def prepare_gradients(self) -> Tensor:
        """Unscale and clip the gradients, and return their norm before clipping."""
        clipped, unclipped = (
            [
                parameter
                for group in self.param_groups
                for parameter in group['params']
                if group['clip'] == clip and parameter.grad is not None
            ]
            for clip in (True, False)
        )
        if self.loss_scale.enabled:
            torch._foreach_div_(
                [p.grad for p in clipped + unclipped], self.loss_scale.value
            )
        norms = [
            full_tensor(get_total_norm([p.grad for p in x]))
            for x in (clipped, unclipped)
        ]
        if self.max_grad_norm and self.clip_each:
            gradients = [p.grad for p in clipped]
            tensor_norms = torch.stack(
                [*map(full_tensor, torch._foreach_norm(gradients))]
            )
            factors = (self.max_grad_norm / (tensor_norms + 1e-6)).clamp(max=1)
            torch._foreach_mul_(local_tensors(gradients), factors.unbind())
        elif self.max_grad_norm and clipped:
            factor = (self.max_grad_norm / (norms[0] + 1e-6)).clamp(max=1)
            torch._foreach_mul_(local_tensors([p.grad for p in clipped]), factor)
        return (norms[0].square() + norms[1].square()).sqrt()

    def step(self, **kwargs: Any) -> None:
        """Step the optimizer, skipping the groups that are currently frozen."""
        for group in self.param_groups:
            if group['frozen']:
                for parameter in group['params']:
                    parameter.grad = None  # No weight decay and no momentum update.
        self.optimizer.step(**kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state, plus the loss scale in fp16."""
        state = self.optimizer.state_dict()
        if self.loss_scale.enabled:
            state['loss_scale'] = [self.loss_scale.value, self.loss_scale.good_steps]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state.

        The checkpoint's tensors are memory-mapped. Keeping them would keep the file on
        disk even after it is deleted.
        """
        weights = [p for group in self.param_groups for p in group['params']]

        def copy_value(like: Tensor, value: Any) -> Any:
            same_shape = (
                isinstance(value, Tensor) and value.ndim and value.shape == like.shape
            )
            return copy_with_layout(like, value) if same_shape else copy.deepcopy(value)

        state = {
            index: {k: copy_value(weights[index], v) for k, v in values.items()}
            for index, values in state_dict['state'].items()
        }
        # `fused` depends on this launch, so the saved value is ignored.
        pairs = zip(state_dict['param_groups'], self.param_groups, strict=True)
        groups = [dict(saved, fused=current.get('fused')) for saved, current in pairs]
        self.optimizer.load_state_dict(dict(state=state, param_groups=groups))
        if self.loss_scale.enabled and 'loss_scale' in state_dict:
            self.loss_scale.value, self.loss_scale.good_steps = state_dict['loss_scale']
