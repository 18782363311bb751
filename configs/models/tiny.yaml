# The shape of ViT-Ti.
MODEL:
  WIDTH: 192
  DEPTH: 12
  HEADS: 3
