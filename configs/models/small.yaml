# The shape of ViT-S.
MODEL:
  WIDTH: 384
  DEPTH: 12
  HEADS: 6
