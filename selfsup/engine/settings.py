"""The config sections that set up the process: `randomness` and `env_cfg`."""

import os
import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from selfsup.errors import (
    UserError,
    check_choice,
    check_count,
    check_flag,
    check_positive,
)

# Loader workers are forked, so that they share the dataset index and the image cache.
_MP_CFG = dict(mp_start_method='fork', opencv_num_threads=0)


@dataclass(frozen=True)
class Randomness:
    """The `randomness` section of a config.

    Attributes:
        seed: Determines the initial weights, the data order, the views and the masks.
        deterministic: Use only deterministic GPU kernels.
    """

    seed: int = 0
    deterministic: bool = False

    def __post_init__(self) -> None:
        check_count('seed', self.seed, minimum=0)
        if self.seed >= 2**32:
            raise UserError(f'seed must be below 2**32, not {self.seed}.')


@dataclass(frozen=True)
class EnvCfg:
    """The `env_cfg` section of a config, with MMEngine's keys.

    Attributes:
        cudnn_benchmark: By default it is on if all batches have the same shapes.
        mp_cfg: Only `mp_start_method='fork'` and `opencv_num_threads=0` are supported.
        dist_cfg: `timeout` in seconds, and `backend`. A CPU run always uses gloo.
        resource_limit: Raise the limit on open files to at least this number.
    """

    cudnn_benchmark: bool | None = None
    mp_cfg: Mapping[str, Any] = field(default_factory=dict)
    dist_cfg: Mapping[str, Any] = field(default_factory=dict)
    resource_limit: int | None = None

    def __post_init__(self) -> None:
        if self.cudnn_benchmark is not None:
            check_flag('cudnn_benchmark', self.cudnn_benchmark)
        for key, value in self.mp_cfg.items():
            check_choice('key of mp_cfg', key, _MP_CFG)
            if value != _MP_CFG[key]:
                raise UserError(
                    f'mp_cfg.{key}={value!r} is not supported, only {_MP_CFG[key]!r}.'
                )
        for key in self.dist_cfg:
            check_choice('key of dist_cfg', key, ['backend', 'timeout'])
        backend = self.dist_cfg.get('backend', 'nccl')
        if backend != 'nccl' and (backend != 'gloo' or torch.cuda.is_available()):
            raise UserError(
                f"dist_cfg.backend={backend!r} is not supported: GPUs use 'nccl', and "
                "CPUs 'gloo'."
            )

    def apply(self) -> None:
        """Set the timeout and the open-file limit. Call it before the ranks connect."""
        if 'timeout' in self.dist_cfg:
            check_positive('dist_cfg.timeout', self.dist_cfg['timeout'])
            os.environ['SELFSUP_TIMEOUT'] = str(self.dist_cfg['timeout'])
        if self.resource_limit is not None:
            check_count('resource_limit', self.resource_limit)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            wanted = min(max(soft, self.resource_limit), hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
