"""Track the position of a crop in its image through crops, flips and rotations."""

# (left, top, right, bottom, flip_x, flip_y, is_transposed). The box is in fractions of
# the image size. It is flipped first, and the result is then transposed.
# A plain tuple for speed: small views create 30,000 of these per second per core.
Placement = tuple[float, float, float, float, bool, bool, bool]

FULL_IMAGE: Placement = (0.0, 0.0, 1.0, 1.0, False, False, False)


def cropped(
    placement: Placement, left: float, top: float, right: float, bottom: float
) -> Placement:
    """Return the placement of a box that is given in fractions of the current crop."""
    if placement is FULL_IMAGE:
        return left, top, right, bottom, False, False, False
    x0, y0, x1, y1, flip_x, flip_y, is_transposed = placement
    if is_transposed:
        left, top, right, bottom = top, left, bottom, right
    if flip_x:
        left, right = 1 - right, 1 - left
    if flip_y:
        top, bottom = 1 - bottom, 1 - top
    width, height = x1 - x0, y1 - y0
    box = x0 + left * width, y0 + top * height, x0 + right * width, y0 + bottom * height
    return *box, flip_x, flip_y, is_transposed


def flipped(placement: Placement, horizontally: bool) -> Placement:
    """Return the placement after a horizontal or a vertical flip of the crop."""
    x0, y0, x1, y1, flip_x, flip_y, is_transposed = placement
    if horizontally != is_transposed:
        return x0, y0, x1, y1, not flip_x, flip_y, is_transposed
    return x0, y0, x1, y1, flip_x, not flip_y, is_transposed


def turned(placement: Placement) -> Placement:
    """Return the placement after rotating the crop 90° counter-clockwise."""
    return flipped((*placement[:6], not placement[6]), horizontally=False)
