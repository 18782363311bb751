# The shape of ViT-B, and of the published base model.
MODEL:
  WIDTH: 768
  DEPTH: 12
  HEADS: 12
