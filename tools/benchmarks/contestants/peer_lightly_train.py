"""lightly-train's default distillation, from FOLDER/teacher into FOLDER/student.

    python peer_lightly_train.py DATA FOLDER SIZE EPOCHS

lightly-train is AGPL, so it runs in an environment of its own. Both models are timm
folders, and the student's weights are replaced by the trained ones.
"""

import os
import sys
from pathlib import Path

os.environ['LIGHTLY_TRAIN_EVENTS_DISABLED'] = '1'  # Send no usage data.

import lightly_train
import timm
from safetensors.torch import save_model


def main(data: str, folder: str, size: str, epochs: str) -> None:
    """Train with the batch size of `distill/adapt`, and otherwise the defaults."""
    student, teacher = (
        timm.create_model(f'local-dir:{Path(folder, role)}', pretrained=True)
        for role in ('student', 'teacher')
    )
    lightly_train.pretrain(
        out=Path(folder, 'out'),
        data=data,
        model=student,
        method_args=dict(teacher=teacher),
        transform_args=dict(image_size=(int(size), int(size))),
        epochs=int(epochs),
        batch_size=32,
    )
    save_model(student, str(Path(folder, 'student', 'model.safetensors')))


if __name__ == '__main__':
    main(*sys.argv[1:])
