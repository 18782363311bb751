# Captions in the style of your own: uniperceiver train --config-file adapt/captions DATA my_photos/captions.csv
_BASE_: ../models/low_rank.yaml

MODEL:
  WEIGHTS: HuggingFaceTB/SmolVLM-256M-Instruct

TASKS:
  caption:
    TYPE: caption
    DTYPE: int8
    BATCH_SIZE: 4
    VAL_LIMIT: 100
    DECODE: {BEAMS: 1}
