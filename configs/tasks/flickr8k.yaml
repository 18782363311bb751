# Captioning and retrieval on Flickr8k's official splits, under DATA_ROOT/flickr8k.
TASKS:
  caption:
    TYPE: caption
    DATA: flickr8k/dataset_flickr8k.json
    MEDIA: flickr8k/images
    CROP: 1
  retrieval:
    TYPE: retrieval
    DATA: flickr8k/dataset_flickr8k.json
    MEDIA: flickr8k/images
    CROP: 1
