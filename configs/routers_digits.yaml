# Dense against experts on the demo's tasks, in a model that is too small for them. benchmarks/routers.py compares them.
_BASE_: demo.yaml

MODEL:
  WIDTH: 32
  HEADS: 2

TASKS:
  classification: {DATA: builtin:digits, BATCH_SIZE: 96}

SOLVER:
  MAX_ITER: 1200
  BASE_LR: 4e-3
