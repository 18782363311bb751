# Small enough to train from scratch on a laptop's CPU.
_BASE_: experts.yaml

MODEL:
  WIDTH: 192
  DEPTH: 4
  HEADS: 3
  MLP_RATIO: 2
  DROP_PATH: 0.1
  IMAGE: {SIZE: 64, PATCH: 8, POOL: mean}
  TEXT: {MAX_LENGTH: 128, POOL: mean}

MOE:
  NUM_EXPERTS: 4

SOLVER:
  PRECISION: auto
