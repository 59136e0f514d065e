# Mask R-CNN with an FPN on COCO, for tools/downstream/train_detectron2.py.
MODEL:
  WEIGHTS: THE_EXPORTED_FILE
  # The values of the ImageNet recipes. The script replaces them with the export's.
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  MASK_ON: true
  BACKBONE: {NAME: build_resnet_fpn_backbone, FREEZE_AT: 0}
  RESNETS: {STRIDE_IN_1X1: false, NORM: SyncBN, OUT_FEATURES: &stages [res2, res3, res4, res5]}
  FPN: {IN_FEATURES: *stages}
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256], [512]]}
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [p2, p3, p4, p5]}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
  ROI_MASK_HEAD: {NUM_CONV: 4}
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
SOLVER: {IMS_PER_BATCH: 16, BASE_LR: 0.02, STEPS: [60000, 80000], MAX_ITER: 90000}
VERSION: 2
