# SmolVLM-256M learns Flickr8k's style of caption from 900 of its 6,000 training photos.
_BASE_: ../adapt/captions.yaml

TASKS:
  caption:
    DATA: flickr8k/dataset_flickr8k.json
    MEDIA: flickr8k/images
    TRAIN_FRACTION: 0.15
    DECODE: {BEAMS: 5, LENGTH_PENALTY: 0.5}

SOLVER:
  # Validating along the way would take as long as training.
  PATIENCE: 0
  EVAL_PERIOD: 0

EVAL:
  BEFORE: false
