"""Checks and workarounds for known installation problems."""

from importlib import import_module, metadata

from selfsup.errors import UserError

_MMCV_PACKAGES = ('mmcv', 'mmcv-lite', 'mmcv-full', 'onedl-mmcv')


def check_installation() -> None:
    """Raise `UserError` for conflicting mmcv packages or a missing libGL.

    Call it before importing mmcv or OpenCV, whose own errors do not name the fix.
    """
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
            f'OpenCV is missing a system library ({error}). Run `apt-get install '
            'libgl1 libglib2.0-0`, or replace opencv-python with '
            'opencv-python-headless.'
        ) from error


def prepare_mmpretrain() -> None:
    """Disable mmpretrain's multimodal models if transformers 5+ is installed.

    Call it before importing mmpretrain's models or datasets. With pycocotools and
    transformers installed, mmpretrain 1.2 also imports its language models, which crash
    on transformers 5. selfsup uses none of them.
    """
    installed = metadata.distributions(name='transformers')
    if any(int(package.version.partition('.')[0]) >= 5 for package in installed):
        from mmpretrain.utils import dependency

        dependency.WITH_MULTIMODAL = False
