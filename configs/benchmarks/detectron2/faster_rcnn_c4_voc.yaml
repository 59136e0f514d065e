# Faster R-CNN C4 on VOC 2007 + 2012, for tools/downstream/train_detectron2.py.
MODEL:
  WEIGHTS: THE_EXPORTED_FILE
  # The values of the ImageNet recipes. The script replaces them with the export's.
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {FREEZE_AT: 0}
  RESNETS: {STRIDE_IN_1X1: false, NORM: SyncBN}
  RPN: {PRE_NMS_TOPK_TEST: 6000, POST_NMS_TOPK_TEST: 1000}
  ROI_HEADS: {NAME: Res5ROIHeadsWithNorm, NUM_CLASSES: 20}
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
DATASETS:
  TRAIN: [voc_2007_trainval, voc_2012_trainval]
  TEST: [voc_2007_test]
SOLVER: {IMS_PER_BATCH: 16, BASE_LR: 0.02, WARMUP_ITERS: 100, STEPS: [18000, 22000], MAX_ITER: 24000}
TEST: {PRECISE_BN: {ENABLED: true}}
VERSION: 2
