# SmolVLM-256M learns Flickr8k's style of caption from a third of its training photos.
_BASE_: ../adapt/captions.yaml

TASKS:
  caption:
    DATA: flickr8k/dataset_flickr8k.json
    MEDIA: flickr8k/images
    TRAIN_FRACTION: 0.33
    # With a higher length penalty, captions run longer than people's and lose BLEU.
    DECODE: {BEAMS: 5, LENGTH_PENALTY: 0.5}

SOLVER:
  EPOCHS: 1
  PATIENCE: 0
  EVAL_PERIOD: 0

EVAL:
  BEFORE: false
