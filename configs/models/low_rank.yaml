# Teaches a pretrained model new tasks, and leaves all that it could do as it was.
MOE:
  ROUTER: task
  RANK: 4
  NUM_EXPERTS: 2
  TOP_K: 2

SOLVER:
  BASE_LR: 1e-3
  WEIGHT_DECAY: 0
  EPOCHS: 2
  PRECISION: auto
  PATIENCE: 3
  # On ten photos, CIDEr is mostly chance. And a pretrained model's recall is often near 100 from the start.
  BEST_BY: loss
  LOG_PERIOD: 10

EVAL:
  BEFORE: true
