"""Running a test's work on the simulated GPU, or on real ones."""

import os
import time
from dataclasses import dataclass

import pytest
import torch
from helpers import ROOT, free_port, import_before_forking

from selfsup.distributed.process_group import distributed_context

SECONDS = 300  # after which a test counts as hung


@dataclass
class Gpus:
    """Runs work on GPUs in other processes, so that a fault ends only one test."""

    simulated: bool

    @property
    def env(self):
        """Variables that give a command the GPUs."""
        if not self.simulated:
            return {}
        folder = str(ROOT / 'tests/simulation')
        return dict(CUDA_VISIBLE_DEVICES='0,1,2,3,4,5,6,7', PYTHONPATH=folder)

    def need(self, count):
        if not self.simulated and torch.cuda.device_count() < count:
            pytest.skip(f'needs {count} GPUs')

    def run(self, function, ranks=1, **card):
        """Call `function` on each rank. `card` describes a simulated GPU."""
        self.need(ranks)
        if self.simulated:
            import_before_forking()
        job = (ranks, free_port(), function, card)
        started = torch.multiprocessing.start_processes(
            self._as_rank, job, ranks, join=False, start_method='fork'
        )
        end = time.monotonic() + SECONDS
        while not started.join(1):
            if time.monotonic() > end:
                for process in started.processes:
                    process.kill()
                pytest.fail(f'The test did not end within {SECONDS} s.')

    def on_cpu(self, function):
        def with_gpus_hidden(rank):
            os.environ['CUDA_VISIBLE_DEVICES'] = ''
            function()

        torch.multiprocessing.start_processes(with_gpus_hidden, start_method='fork')

    def _as_rank(self, rank, ranks, port, function, card):
        os.environ.update(self.env, MASTER_ADDR='127.0.0.1', MASTER_PORT=port)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS='1')
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        if self.simulated:
            import simulated_cuda

            simulated_cuda.install(**card)
        with distributed_context() as device:
            assert device.type == 'cuda', 'These tests need a GPU.'
            function()
