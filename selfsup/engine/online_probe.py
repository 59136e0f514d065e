"""BYOL's online probe: a classifier trained during the run without affecting it."""

import copy
from typing import Any

import torch
from torch import Tensor

from selfsup.errors import UserError
from selfsup.metrics.classification import Scores, predict, score
from selfsup.models.algorithms import Algorithm
from selfsup.models.heads import LinearHead
from selfsup.ops.collectives import mean_over_ranks
from selfsup.structures import Batch

_LEARNING_RATE = 3e-3  # For Adam, on standardised features.


class OnlineProbe:
    """A linear classifier on features that the encoder branch already computes.

    Each step trains it on one feature per image.

    Args:
        classes: The number of classes.
    """

    def __init__(
        self, algorithm: Algorithm, classes: int, device: torch.device
    ) -> None:
        branch = algorithm.encoder()
        self.head = LinearHead(branch.backbone.out_channels, classes, 'batch', 0).to(
            device
        )
        self.optimizer = torch.optim.Adam(self.head.parameters(), _LEARNING_RATE)
        self._algorithm = algorithm
        algorithm.start_watching()

    def learn(self, batch: Batch) -> None:
        """Update the classifier with the features from the algorithm's last step."""
        if not (watched := self._algorithm.watched()):
            raise UserError(
                'The online probe saw no pooled feature of the encoder branch. Call '
                "self.watch(...) in the algorithm's loss."
            )
        if (count := len(batch['label'])) < 2:
            raise UserError(
                'The online probe needs two images on each rank. Raise --batch-size.'
            )
        seeds = torch.cat([each.seeds for each in watched])[:count]
        features = torch.cat([each.features for each in watched])[:count]
        # Find each crop's image by its seed, because a method may reorder its crops.
        table = torch.cat([view.seeds for view in batch['views'].values()])
        images = (seeds[:, None, None] == table).any(1).byte().argmax(1)
        self.head.train().zero_grad()
        features = features.to(self.head.fc.weight.dtype)
        self.head.loss(features, batch['label'][images]).backward()
        for parameter in self.head.parameters():
            assert parameter.grad is not None
            parameter.grad = mean_over_ranks(parameter.grad)
        self.optimizer.step()

    @torch.no_grad()
    def score(self, features: Tensor, labels: Tensor) -> Scores:
        """Return the classifier's scores for (N, D) features and (N,) labels."""
        head, device = self.head.eval(), self.head.fc.weight.device
        ranked = [predict(head(rows.to(device))).cpu() for rows in features.split(4096)]
        return score(torch.cat(ranked), labels)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the classifier and its optimizer."""
        return dict(head=self.head.state_dict(), optimizer=self.optimizer.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the output of `state_dict`."""
        self.head.load_state_dict(state['head'])
        self.optimizer.load_state_dict(copy.deepcopy(state['optimizer']))
