"""`eval knn`: k-nearest-neighbour classification on frozen features."""

from dataclasses import dataclass
from typing import ClassVar

from selfsup.errors import UserError
from selfsup.evaluation.protocols.base import Protocol, Result, Task, labels_of
from selfsup.metrics.knn import KNN
from selfsup.registry import PROTOCOLS


@PROTOCOLS.register_module('knn')
@dataclass
class NearestNeighbours(Protocol):
    """Classifies each image by a weighted vote of its `k` nearest training images.

    Each vote has the weight exp(cosine / temperature). If the training and test sets
    are the same, each image is excluded from its own neighbours (leave-one-out).
    """

    leaves_one_out: ClassVar[bool] = True

    k: int = KNN.k
    temperature: float = KNN.temperature

    def run(self, task: Task) -> Result:
        knn = KNN(self.k, self.temperature, task.device)
        leave_one_out = task.same_images
        if self.k > (available := len(task.train) - int(leave_one_out)):
            raise UserError(
                f'k={self.k} is more than the {available} possible neighbours. Pass '
                f'--cfg-options k={available} or less.'
            )
        extract = self.feature_extractor(task)
        bank = extract(task.train)
        queries = None if leave_one_out else extract(task.test)
        sets = (bank, labels_of(task.train), queries, labels_of(task.test))
        return dict(
            self.on_rank0(lambda: knn.score(*sets)),
            leave_one_out=leave_one_out,
        )

    def summary(self, result: Result) -> str:
        suffix = '  by leave-one-out' if result['leave_one_out'] else ''
        return super().summary(result) + suffix
