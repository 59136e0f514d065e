"""Faults of an installation that have a known fix."""

from importlib import import_module, metadata

from selfsup.errors import UserError

_MMCV_PACKAGES = ('mmcv', 'mmcv-lite', 'mmcv-full', 'onedl-mmcv')


def check_installation() -> None:
    """Explain clashing mmcv packages or a missing libGL before an import trips."""
    found = [name for name in _MMCV_PACKAGES if any(metadata.distributions(name=name))]
    if len(found) > 1:
        raise UserError(
            f"{' and '.join(found)} are both installed and overwrite each other's "
            f'files. Run `pip uninstall {" ".join(found)}`, then install one of them.'
        )
    try:
        import_module('cv2')
    except ImportError as error:
        if '.so' not in str(error):
            raise
        raise UserError(
            f'OpenCV lacks a system library ({error}). Run `apt-get install libgl1 '
            'libglib2.0-0`, or replace opencv-python with opencv-python-headless.'
        ) from error


def prepare_mmpretrain() -> None:
    """Call this before importing mmpretrain's models or data sets.

    With pycocotools and transformers installed, mmpretrain 1.2 imports its language
    models too, and those crash on transformers 5. We use none of them.
    """
    installed = metadata.distributions(name='transformers')
    if any(int(each.version.partition('.')[0]) >= 5 for each in installed):
        from mmpretrain.utils import dependency

        dependency.WITH_MULTIMODAL = False
