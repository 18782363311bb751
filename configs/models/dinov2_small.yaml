# A frozen DINOv2-small sees the image. New text blocks join it for the last four layers and read its keys and values.
MODEL:
  INIT: {IMAGE: facebook/dinov2-small}
  FREEZE: [image]
  MLP_RATIO: 2
  DROPOUT: 0.1
  IMAGE:
    POOL: lead_mean
    NORMALIZE_MEMORY: true
    FEATURE_DROPOUT: 0.3
  TEXT:
    FIRST_LAYER: 8
    # Retrieval texts and class names are means of word embeddings, which makes a thousand negatives a step cheap.
    TARGET_FIRST_LAYER: 12
    POOL: mean
    MAX_LENGTH: 64

SOLVER:
  PRECISION: auto
