# The shape of ViT-L, and of the published large model.
MODEL:
  WIDTH: 1024
  DEPTH: 24
  HEADS: 16
