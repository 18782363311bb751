# Captioning and retrieval on real photos, with no pretrained weights.
_BASE_: [../models/experts.yaml, ../tasks/flickr8k.yaml]

MODEL:
  WIDTH: 192
  DEPTH: 4
  HEADS: 3
  MLP_RATIO: 2
  DROP_PATH: 0.1
  IMAGE: {SIZE: 64, PATCH: 8, POOL: mean}
  TEXT: {MAX_LENGTH: 64, POOL: mean}

MOE:
  NUM_EXPERTS: 4

TOKENIZER:
  VOCAB_SIZE: 2048

TASKS:
  caption:
    BATCH_SIZE: 16
    LABEL_SMOOTHING: 0.1
    AUGMENT: &augment {MIN_SCALE: 0.5, FLIP: 0.5}
  retrieval:
    BATCH_SIZE: 64
    LABEL_SMOOTHING: 0.1
    AUGMENT: *augment

SOLVER:
  MAX_ITER: 3000
  BASE_LR: 1e-3
  TASKS_PER_STEP: 0
  PRECISION: auto
  LOG_PERIOD: 50
  EVAL_PERIOD: 1000
