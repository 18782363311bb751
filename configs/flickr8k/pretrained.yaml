_BASE_: [../models/dinov2_small.yaml, ../tasks/flickr8k.yaml]

TASKS:
  caption:
    BATCH_SIZE: 16
    LABEL_SMOOTHING: 0.1
  retrieval:
    BATCH_SIZE: 512
    LOSS_WEIGHT: 0.25

SOLVER:
  MAX_ITER: 1500
  BASE_LR: 1e-3
  TASKS_PER_STEP: 0
  LOG_PERIOD: 50
  EVAL_PERIOD: 750
