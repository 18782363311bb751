# SigLIP learns Flickr8k's style of description from half of its training photos.
_BASE_: ../adapt/search.yaml

MOE:
  # With the whole image tower frozen, a step only looks its features up.
  TOWERS: [text]
  RANK: 8

TASKS:
  retrieval:
    DATA: flickr8k/dataset_flickr8k.json
    MEDIA: flickr8k/images
    TRAIN_FRACTION: 0.5
    BATCH_SIZE: 256
    VAL_LIMIT: 500

SOLVER:
  BASE_LR: 3e-3
  EPOCHS: 10
  EVAL_PERIOD: 40

EVAL:
  BEFORE: false
