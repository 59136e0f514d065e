"""Options that several verbs share."""

from collections.abc import Mapping
from typing import Any

from selfsup.sizes import check_size


def with_named_options(
    cfg_options: Mapping[str, Any] | None,
    image_size: Any,
    batch_size: int | None = None,
) -> dict[str, Any]:
    """Return `cfg_options`, plus the size of the test view and the batch size."""
    options = dict(cfg_options or {})
    if image_size is not None:
        options['preprocess.image_size'] = check_size('--image-size', image_size)
    if batch_size is not None:
        options['batch_size'] = batch_size
    return options
