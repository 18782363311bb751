# Merged experts in the paper's number and layers. Add it after a size: _BASE_: [models/base, models/experts]
MOE:
  ROUTER: attribute
  NUM_EXPERTS: 8
  TOP_K: 2
  LAYERS: every_other
