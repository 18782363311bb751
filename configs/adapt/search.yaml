# Search by your own kind of description: uniperceiver train --config-file adapt/search DATA my_photos/captions.csv
_BASE_: ../models/low_rank.yaml

MODEL:
  WEIGHTS: google/siglip-base-patch16-224

MOE:
  # With the whole image tower frozen, a step only looks its features up, and can afford many negatives.
  TOWERS: [text]
  # What the layers below make of a text is computed once, and cached.
  LAYERS: last_quarter
  RANK: 8

TASKS:
  retrieval:
    TYPE: retrieval
    DTYPE: int8
    BATCH_SIZE: auto
    VAL_LIMIT: 500

SOLVER:
  BASE_LR: auto
  EPOCHS: 10
