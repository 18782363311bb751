# One small model learns three tasks on generated scenes of handwritten digits. It needs no download.
MODEL:
  WIDTH: 64
  DEPTH: 4
  HEADS: 4
  MLP_RATIO: 2
  IMAGE: {SIZE: 32, PATCH: 16}
  TEXT: {MAX_LENGTH: 64}

MOE:
  ROUTER: attribute
  NUM_EXPERTS: 4
  TOP_K: 2

TASKS:
  caption:
    TYPE: caption
    DATA: builtin:scenes
  retrieval:
    TYPE: retrieval
    DATA: builtin:scenes
  classification:
    TYPE: classification
    DATA: builtin:digits

SOLVER:
  MAX_ITER: 1200
  BASE_LR: 2e-3
  TASKS_PER_STEP: 0
  LOG_PERIOD: 50
  EVAL_PERIOD: 400
  CHECKPOINT_PERIOD: 400
