"""The iNaturalist 2018 and 2019 datasets, in their published format."""

import json
from pathlib import Path

import numpy as np

from selfsup.datasets.sources.files import ImageFiles
from selfsup.errors import UserError
from selfsup.registry import DATASETS


@DATASETS.register_module()
class INaturalist(ImageFiles):
    """The images listed in an iNaturalist annotation file.

    Classes are named by their ids, because the published files hide the species names.

    Args:
        root: The folder that contains the images and the annotation file.
        ann_file: The annotation file, such as train2018.json, relative to `root`.
    """

    def __init__(self, root: str | Path, ann_file: str) -> None:
        root = Path(root).expanduser()
        try:
            data = json.loads((root / ann_file).read_bytes())
            categories = {a['image_id']: a['category_id'] for a in data['annotations']}
            names = [image['file_name'] for image in data['images']]
            ids = [categories[image['id']] for image in data['images']]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{root / ann_file} is not an iNaturalist annotation file: {error!r}.'
            ) from error
        super().__init__(root, names)
        classes, self.labels = np.unique(ids, return_inverse=True)
        self.classes = [str(number) for number in classes]
