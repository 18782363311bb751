# One small model learns three tasks on generated scenes of handwritten digits. It needs no download.
MODEL:
  WIDTH: 64
  DEPTH: 2
  HEADS: 4
  MLP_RATIO: 2
  # On a grid of only 2 x 2 patches, the sine positions must be stretched to differ by much.
  IMAGE: {SIZE: 32, PATCH: 16, POSITION_SCALE: 300}
  TEXT: {MAX_LENGTH: 64}

MOE:
  ROUTER: attribute
  NUM_EXPERTS: 4
  TOP_K: 2
  LAYERS: all

TASKS:
  caption:
    TYPE: caption
    DATA: builtin:scenes
  retrieval:
    TYPE: retrieval
    DATA: builtin:scenes
    LOSS_WEIGHT: 0.5
  classification:
    TYPE: classification
    DATA: builtin:warped
    VAL_DATA: builtin:digits
    VAL_SPLIT: val
    TEST_DATA: builtin:digits
    TEST_SPLIT: test
    BATCH_SIZE: 128
    LABEL_SMOOTHING: 0.1
    # Retrieval shares its route and has larger gradients.
    LOSS_WEIGHT: 4

SOLVER:
  MAX_ITER: 1500
  BASE_LR: 2.5e-3
  TASKS_PER_STEP: 0
  LOG_PERIOD: 50
  EVAL_PERIOD: 500
  CHECKPOINT_PERIOD: 500
