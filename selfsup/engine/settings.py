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

# The workers are forked, so that they share the index and the cache.
_MP_CFG = dict(mp_start_method='fork', opencv_num_threads=0)


@dataclass(frozen=True)
class Randomness:
    """A config's `randomness`.

    Attributes:
        seed: Decides the initial weights, the order, the views and the masks.
        deterministic: Use only GPU kernels that give repeatable results.
    """

    seed: int = 0
    deterministic: bool = False

    def __post_init__(self) -> None:
        check_count('seed', self.seed, least=0)
        if self.seed >= 2**32:
            raise UserError(f'seed must be below 2**32, not {self.seed}.')


@dataclass(frozen=True)
class EnvCfg:
    """A config's `env_cfg`, with MMEngine's keys.

    Attributes:
        cudnn_benchmark: By default on, if all batches have the same shapes.
        dist_cfg: `timeout` in seconds, and `backend`. A CPU always uses gloo.
        resource_limit: The least number of files that the process may open.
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
        """Set the limits of this process. Call it before the ranks connect."""
        if 'timeout' in self.dist_cfg:
            check_positive('dist_cfg.timeout', self.dist_cfg['timeout'])
            os.environ['SELFSUP_TIMEOUT'] = str(self.dist_cfg['timeout'])
        if self.resource_limit is not None:
            check_count('resource_limit', self.resource_limit)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            wanted = min(max(soft, self.resource_limit), hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
