# Documents to your own JSON: uniperceiver train --config-file adapt/fields DATA my_scans/labels.jsonl
_BASE_: ../models/low_rank.yaml

MODEL:
  WEIGHTS: HuggingFaceTB/SmolVLM-256M-Instruct

MOE:
  RANK: 16
  NUM_EXPERTS: 1
  TOP_K: 1

TASKS:
  fields:
    TYPE: fields
    DTYPE: int8
    BATCH_SIZE: 2
    # Confidence is calibrated on these, so a small set spares more of them.
    VAL_FRACTION: 0.15
    VAL_LIMIT: 200

SOLVER:
  EPOCHS: 4
  # Accuracy goes on rising after the loss has turned, and a few documents cannot tell two epochs apart.
  BEST_BY: last

EVAL:
  # The first validation shows the starting model, whose replies are long and slow.
  BEFORE: false
