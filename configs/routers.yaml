# Dense against experts on real data, in a model that is too small for its tasks. benchmarks/routers.py compares them.
_BASE_:
  - tasks/imagenette.yaml
  - tasks/wikitext2.yaml

MODEL:
  WIDTH: 24
  DEPTH: 2
  HEADS: 2
  MLP_RATIO: 2
  IMAGE: {SIZE: 24, PATCH: 8, POOL: mean}
  TEXT: {MAX_LENGTH: 32, POOL: mean}

MOE:
  ROUTER: attribute
  LAYERS: all
  # Two experts of half the width are the active parameters of one dense MLP.
  TOKEN: {MLP_RATIO: 1}

TASKS:
  imagenette: {BATCH_SIZE: 16, EVAL_BATCH_SIZE: 250}
  caption:
    TYPE: caption
    DATA: flickr8k/dataset_flickr8k.json
    MEDIA: flickr8k/images
    CROP: 1
    BATCH_SIZE: 8
    EVAL_BATCH_SIZE: 250
    CAPTIONS_PER_IMAGE: 2
  wikitext2: {BATCH_SIZE: 48, EVAL_BATCH_SIZE: 500, MAX_LENGTH: 16}

TOKENIZER:
  # With few tokens the blocks must spell, and the word table is a small part of the model.
  VOCAB_SIZE: 512

SOLVER:
  MAX_ITER: 1500
  BASE_LR: 8e-3
  TASKS_PER_STEP: 0
  LOG_PERIOD: 100
