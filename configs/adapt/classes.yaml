# A classifier from a folder per class: uniperceiver train --config-file adapt/classes DATA my_photos
_BASE_: ../models/low_rank.yaml

MODEL:
  WEIGHTS: google/siglip-base-patch16-224

MOE:
  # What the layers below make of an image is computed once, and cached.
  LAYERS: last_quarter

TASKS:
  classification:
    TYPE: classification
    DTYPE: int8
    BATCH_SIZE: 16
    # Each class name that a step compares with runs through the text tower.
    CANDIDATES: 32
    VAL_LIMIT: 500

SOLVER:
  # The classes are fitted to the frozen features first. With 1,000 pictures or more, experts then train for 5 epochs.
  EPOCHS: auto
