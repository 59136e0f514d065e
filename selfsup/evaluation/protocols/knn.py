"""`eval knn`."""

from dataclasses import dataclass
from typing import ClassVar

from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.errors import UserError
from selfsup.evaluation.protocols.base import Protocol, Result, Task, labels_of
from selfsup.metrics.knn import KNN
from selfsup.registry import PROTOCOLS


@PROTOCOLS.register_module('knn')
@dataclass
class NearestNeighbours(Protocol):
    """The `k` nearest training images vote exp(cosine / temperature)."""

    leaves_one_out: ClassVar[bool] = True

    k: int = KNN.k
    temperature: float = KNN.temperature

    def run(self, task: Task) -> Result:
        knn = KNN(self.k, self.temperature, task.device)
        leave_one_out = task.one_set
        if self.k > (available := len(task.train) - leave_one_out):
            raise UserError(
                f'k={self.k} is more than the {available} possible neighbours. Pass '
                f'--cfg-options k={available} or less.'
            )
        extract = self.features_of(task)
        bank = extract(task.train)
        queries = None if leave_one_out else extract(task.test)
        sets = (bank, labels_of(task.train), queries, labels_of(task.test))
        return dict(
            on_rank0_with_all_cores(lambda: knn.score(*sets)),
            leave_one_out=leave_one_out,
        )

    def summary(self, result: Result) -> str:
        return super().summary(result) + '  by leave-one-out' * result['leave_one_out']
