"""Options that several verbs share."""

from collections.abc import Mapping
from typing import Any

from selfsup.sizes import check_size


def with_image_size(
    cfg_options: Mapping[str, Any] | None, image_size: Any
) -> dict[str, Any]:
    """Return `cfg_options`, plus the option that sets the size of the test view."""
    options = dict(cfg_options or {})
    if image_size is not None:
        options['preprocess.image_size'] = check_size('--image-size', image_size)
    return options
