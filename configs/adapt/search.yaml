# Search by your own kind of description: uniperceiver train --config-file adapt/search DATA my_photos/captions.csv
_BASE_: ../models/low_rank.yaml

MODEL:
  WEIGHTS: google/siglip-base-patch16-224

MOE:
  # What the layers below make of an image is computed once, and cached.
  LAYERS: last_quarter

TASKS:
  retrieval:
    TYPE: retrieval
    BATCH_SIZE: 32
    VAL_LIMIT: 200
