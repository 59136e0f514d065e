# UPerNet on ADE20K with an exported ViT, for tools/downstream/train_openmmlab.py.
_base_ = ['mmseg::vit/vit_vit-b16_mln_upernet_8xb2-80k_ade20k-512x512.py']

model = dict(
    pretrained=None,
    backbone=dict(
        patch_bias=True,
        final_norm=True,
        init_cfg=dict(type='Pretrained', checkpoint='THE_EXPORTED_FILE'),
    ),
)
