"""torchvision's RoIAlign over several feature maps, made fast on a CPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper


class RoIPooler(MultiScaleRoIAlign):
    """Pools each box from the map that suits its size.

    torchvision's CPU kernel uses one thread and one channel at a time, and takes most
    of a small detector's time. Here each cell is a weighted sum of feature vectors.

    Args:
        strides: Those of the maps, which are named '0', '1', …
        size: The side of the output.
        samples: The sampling points along each side of a cell. 0 adapts it to the box.
    """

    def __init__(self, strides: Sequence[int], size: int, samples: int) -> None:
        super().__init__([str(n) for n in range(len(strides))], size, samples)
        # torchvision would infer these from the first image, wrongly if that is small.
        self.scales = [1 / stride for stride in strides]
        self.map_levels = LevelMapper(
            *(int(math.log2(strides[end])) for end in (0, -1))
        )

    def forward(
        self, x: Mapping[str, Tensor], boxes: list[Tensor], image_shapes: Any
    ) -> Tensor:
        """Return (R, C, size, size) features for each image's (R_i, 4) boxes."""
        maps = [x[name] for name in self.featmap_names]
        if (
            not (maps[0].is_cpu and self.sampling_ratio)
            or torch.compiler.is_exporting()
        ):
            return super().forward(x, boxes, image_shapes)
        table = torch.cat([each.permute(0, 2, 3, 1).flatten(0, 2) for each in maps])
        sizes = torch.tensor([each.shape[2:] for each in maps])
        level_rows = len(boxes) * sizes.prod(1)
        levels = self.map_levels(boxes)
        heights, widths = sizes[levels].unbind(1)
        images = torch.repeat_interleave(torch.tensor(list(map(len, boxes))))
        firsts = (level_rows.cumsum(0) - level_rows)[levels] + images * heights * widths
        scaled = torch.cat(boxes).detach() * table.new_tensor(self.scales)[levels, None]
        x0, y0, x1, y1 = scaled.unbind(1)
        rows, row_weights = self._taps(y0, y1, heights)
        columns, column_weights = self._taps(x0, x1, widths)
        rows = firsts[:, None, None] + rows * widths[:, None, None]
        # (R, cell row, cell column, row tap, column tap)
        indices = rows[:, :, None, :, None] + columns[:, None, :, None]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None]
        taps = indices.shape[-1] ** 2
        cells = F.embedding_bag(
            indices.reshape(-1, taps),
            table,
            mode='sum',
            per_sample_weights=weights.reshape(-1, taps),
        )
        return cells.view(*indices.shape[:3], table.shape[1]).permute(0, 3, 1, 2)

    def _taps(self, start: Tensor, end: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (R, size, taps) positions and bilinear weights along one axis."""
        size, samples = self.output_size[0], self.sampling_ratio
        fractions = (torch.arange(size * samples).to(start) + 0.5) / (size * samples)
        points = start[:, None] + fractions * (end - start).clamp_min(1)[:, None]
        inside = (points >= -1) & (points <= sides[:, None])
        last = sides[:, None] - 1
        points = points.nan_to_num().clamp_min(0).minimum(last)
        low = points.long()
        positions = torch.stack([low, (low + 1).minimum(last)], 2)
        weights = torch.stack([1 - (points - low), points - low], 2)
        shape = len(start), size, 2 * samples
        return positions.view(shape), (weights * inside[..., None] / samples).view(
            shape
        )
