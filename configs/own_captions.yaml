# Captioning and search from photos with captions:
#   uniperceiver train --config-file own_captions DATA my_photos/captions.csv
_BASE_: models/dinov2_small.yaml

TASKS:
  caption:
    TYPE: caption
    CROP: 1
    BATCH_SIZE: 16
    LABEL_SMOOTHING: 0.1
    VAL_LIMIT: 300
  retrieval:
    TYPE: retrieval
    CROP: 1
    BATCH_SIZE: 256
    LOSS_WEIGHT: 0.25

SOLVER:
  MAX_ITER: 1500
  TASKS_PER_STEP: 0
  EVAL_PERIOD: 150
  LOG_PERIOD: 50
