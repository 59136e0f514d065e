"""Applies a run's `image_size` to its views and its test view."""

from mmengine.config import Config

from selfsup.config import values_of
from selfsup.config.image_size import resized_views
from selfsup.config.load import changed_config
from selfsup.errors import construct
from selfsup.transforms import Preprocess


def apply_image_size(cfg: Config) -> Config:
    """Return `cfg` with the sizes that its `image_size` implies.

    Call it after the initial weights have set `preprocess`. Applying it twice changes
    nothing, so a stored config can be run again.
    """
    values = values_of(cfg)
    if values.get('image_size') is None:
        return cfg
    view = construct(Preprocess, values['preprocess'], 'preprocess')
    view = view.resized(values['image_size'])
    options = dict(
        image_size=view.crop,
        preprocess=dict(resize=view.resize, crop=view.crop),
        views=resized_views(values['views'], view.crop),
    )
    return changed_config(cfg, options)
