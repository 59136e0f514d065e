"""The iNaturalist 2018 and 2019 challenges, as they are published."""

import json
from pathlib import Path

import numpy as np

from selfsup.datasets.sources.files import ImageFiles
from selfsup.errors import UserError
from selfsup.registry import DATASETS


@DATASETS.register_module()
class INaturalist(ImageFiles):
    """The images of `ann_file`, such as train2018.json. Both lie in `root`.

    Classes are named by their ids, because the published files hide the species.
    """

    def __init__(self, root: str | Path, ann_file: str) -> None:
        root = Path(root).expanduser()
        try:
            listed = json.loads((root / ann_file).read_bytes())
            kinds = {a['image_id']: a['category_id'] for a in listed['annotations']}
            names = [image['file_name'] for image in listed['images']]
            ids = [kinds[image['id']] for image in listed['images']]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{root / ann_file} is not an iNaturalist annotation file: {error!r}.'
            ) from error
        super().__init__(root, names)
        classes, self.labels = np.unique(ids, return_inverse=True)
        self.classes = [str(number) for number in classes]
