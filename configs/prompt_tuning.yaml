# Prompt tuning as in the paper. Inherit from it, and add MODEL.WEIGHTS and TASKS.
# For a classification task, also set PROMPT.LABEL and PROMPT.FC.
MODEL:
  TRAIN_ONLY: [prompt, norm]

PROMPT:
  INPUT_LENGTH: 10
  TARGET_LENGTH: 10
  MARKER: true

SOLVER:
  MAX_ITER: 500
  WARMUP_ITERS: 50
  WEIGHT_DECAY: 0
