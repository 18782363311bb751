# A classifier from a folder per class: uniperceiver train --config-file own_classes DATA my_photos
_BASE_: models/dinov2_small.yaml

TASKS:
  classification:
    TYPE: classification
    BATCH_SIZE: 128
    LABEL_SMOOTHING: 0.1

SOLVER:
  MAX_ITER: 500
  WARMUP_ITERS: 50
  EVAL_PERIOD: 100
  LOG_PERIOD: 100
