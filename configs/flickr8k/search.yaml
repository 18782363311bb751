# SigLIP learns Flickr8k's style of description from half of its training photos.
_BASE_: ../adapt/search.yaml

TASKS:
  retrieval:
    DATA: flickr8k/dataset_flickr8k.json
    MEDIA: flickr8k/images
    TRAIN_FRACTION: 0.5

SOLVER:
  EVAL_PERIOD: 40

EVAL:
  BEFORE: false
