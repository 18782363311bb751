# Captioning and retrieval on a frozen DINOv2-small. Its cached keys and values take 13 GB of disk.
_BASE_: [../models/dinov2_small.yaml, ../tasks/flickr8k.yaml]

TASKS:
  caption:
    BATCH_SIZE: 16
    LABEL_SMOOTHING: 0.1
  retrieval:
    BATCH_SIZE: 512
    LOSS_WEIGHT: 0.25

SOLVER:
  MAX_ITER: 2100
  BASE_LR: 1e-3
  TASKS_PER_STEP: 0
  LOG_PERIOD: 50
  EVAL_PERIOD: 700
