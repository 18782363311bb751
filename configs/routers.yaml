# The paper's central comparison, at small scale. Set MOE.ROUTER, or run them all with benchmarks/routers.py.
_BASE_:
  - models/micro.yaml
  - tasks/imagenette.yaml
  - tasks/wikitext2.yaml

MODEL:
  WIDTH: 128
  HEADS: 4
  MLP_RATIO: 4
  DROP_PATH: 0
  IMAGE: {SIZE: 48}

MOE:
  NUM_EXPERTS: 8
  # Two experts of half the width are the active parameters of one dense MLP.
  TOKEN: {MLP_RATIO: 2}

TASKS:
  imagenette: {BATCH_SIZE: 32}
  caption:
    TYPE: caption
    DATA: flickr8k/dataset_flickr8k.json
    MEDIA: flickr8k/images
    CROP: 1
    BATCH_SIZE: 16
    CAPTIONS_PER_IMAGE: 2
  wikitext2: {BATCH_SIZE: 24}

TOKENIZER:
  VOCAB_SIZE: 2048

SOLVER:
  MAX_ITER: 600
  BASE_LR: 1.5e-3
  TASKS_PER_STEP: 0
  LOG_PERIOD: 100
  CHECKPOINT_PERIOD: 300
