"""An adapter for mmpretrain's classification datasets."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets.io.decode import MaxDownscale
from selfsup.datasets.sources.files import ImageFiles
from selfsup.errors import UserError
from selfsup.registry import DATASETS


class MMPretrainDataset(ImageFiles):
    """Wraps the dataset built from `dict(type='mmpretrain.NAME', **options)`.

    Only its list of images and labels is used. The files are decoded by selfsup.

    Args:
        name: The class name of the mmpretrain dataset.
        root: An alias for `data_root`.
        data_root: The root folder of the dataset.
        short_side: Downscale larger images to this short side when reading them.
    """

    def __init__(
        self,
        name: str,
        root: str | Path | None = None,
        data_root: str | Path | None = None,
        short_side: int | None = None,
        **options: Any,
    ) -> None:
        if options.get('pipeline'):
            raise UserError(
                "Remove `pipeline` from the dataset. The config's views are used "
                'instead.'
            )
        root = Path(data_root or root or '').expanduser().absolute()
        try:
            dataset = DATASETS.build(
                dict(options, type=f'mmpretrain.{name}', data_root=str(root))
            )
        except (OSError, RuntimeError) as error:
            raise UserError(f'{root} does not contain {name}: {error}') from error
        if not (items := [dataset.get_data_info(n) for n in range(len(dataset))]):
            raise UserError(f'{name} lists no images in {root}.')
        if not {'img', 'img_path'} & items[0].keys():
            raise UserError(f'The items of {name} have neither img nor img_path.')
        self._arrays = None
        if 'img' in items[0]:  # CIFAR and MNIST are already decoded, as RGB or grey.
            self._arrays = np.stack([np.atleast_3d(item['img']) for item in items])
            split = options.get('split', 'train')
            names = [f'{name}[{split}, {index}]' for index in range(len(items))]
        else:
            names = [os.path.relpath(item['img_path'], root) for item in items]
        super().__init__(root, names, short_side)

        labels = [item.get('gt_label', -1) for item in items]
        self.classes = [str(name) for name in dataset.CLASSES or ()]
        if isinstance(labels[0], list):
            self.labels = np.zeros((len(items), len(self.classes)), np.int8)
            for row, item in zip(self.labels, items, strict=True):
                row[item.get('gt_label_difficult') or []] = -1
                row[item['gt_label']] = 1
            return
        self.labels = np.array(labels, np.int64)
        if self.labels.min() < 0:
            self.classes = []
        elif not self.classes:
            self.classes = [str(number) for number in range(self.labels.max() + 1)]
        elif self.labels.max() >= len(self.classes):
            raise UserError(
                f'{self.path(int(self.labels.argmax()))} has label '
                f'{self.labels.max()}, but {name} has only {len(self.classes)} classes.'
            )

    def stored_bytes(self, index: int) -> int:
        return super().stored_bytes(index) if self._arrays is None else 0

    def decoded(self, index: int, max_downscale: MaxDownscale | None) -> np.ndarray:
        if self._arrays is None:
            return super().decoded(index, max_downscale)
        image = self._arrays[index]
        return np.broadcast_to(image, (*image.shape[:2], 3)).copy()
