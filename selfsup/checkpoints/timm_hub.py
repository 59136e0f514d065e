"""`timm:NAME`: timm's pretrained weights, with its own test view."""

import timm

from selfsup.checkpoints.encoder import Encoder
from selfsup.checkpoints.format import load_whole
from selfsup.errors import UserError, check_choice
from selfsup.models.backbones.adapters import TimmBackbone
from selfsup.transforms import Preprocess


def read_timm(name: str) -> Encoder:
    """Download the weights, or take them from Hugging Face's cache."""
    known = timm.list_pretrained()
    check_choice(
        'pretrained timm model', name, {*known, *(n.split('.')[0] for n in known)}
    )
    view = timm.models.get_pretrained_cfg(name)
    assert view is not None
    _, height, width = view.input_size
    if height != width or view.crop_pct > 1 or view.crop_mode == 'border':
        raise UserError(f'timm:{name} needs a padded or oblong view, which we lack.')
    preprocessing = Preprocess(
        resize=int(height / view.crop_pct),
        crop=height,
        interpolation=view.interpolation,
        mean=view.mean,
        std=view.std,
        squash=view.crop_mode == 'squash',
    )
    try:
        # With its classifier: to leave that out, timm would load without checking.
        state = timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # The hub's clients share no base class.
        reason = ' '.join(str(error).split())[:300]
        raise UserError(f'Cannot get the weights of timm:{name}: {reason}') from error
    source = f'timm:{name.split(".")[0]}.{view.tag}'.removesuffix('.None')
    config = dict(type=f'timm.{name}')
    backbone = TimmBackbone(name)
    wanted = backbone.network.state_dict()
    load_whole(
        backbone.network, {k: v for k, v in state.items() if k in wanted}, source
    )
    return Encoder(backbone, config, preprocessing, source, 'published')
