"""The base class of methods that use two global crops and any number of local ones."""

from selfsup.models.algorithms.base import Algorithm
from selfsup.structures import Batch, View


class MultiCrop(Algorithm):
    """A method with global views 'view1' and 'view2', and optional 'local' crops."""

    required_views = ('view1', 'view2')
    optional_views = ('local',)

    def crops_of(self, batch: Batch) -> list[View]:
        """Return one view with both global crops, and then the local view, if any."""
        views = batch['views']
        both = views['view1'].join(views['view2'])
        return [both, views['local']] if 'local' in views else [both]
