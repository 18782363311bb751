# Captioning and retrieval on real photos, with no pretrained weights.
_BASE_: [../models/micro.yaml, ../tasks/flickr8k.yaml]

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
  MAX_ITER: 2800
  TASKS_PER_STEP: 0
  LOG_PERIOD: 50
  EVAL_PERIOD: 700
