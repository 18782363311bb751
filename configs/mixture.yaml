# One model, from scratch, on images, video and text.
_BASE_:
  - models/micro.yaml
  - tasks/imagenette.yaml
  - tasks/flickr8k.yaml
  - tasks/weizmann.yaml
  - tasks/msvd.yaml
  - tasks/daquar.yaml
  - tasks/wikitext2.yaml
  - tasks/sst2.yaml

TASKS:
  imagenette: {WEIGHT: 2}
  caption: {WEIGHT: 2, BATCH_SIZE: 16, AUGMENT: &augment {MIN_SCALE: 0.5, FLIP: 0.5}}
  retrieval: {WEIGHT: 2, AUGMENT: *augment}
  weizmann: {WEIGHT: 0.5}
  msvd_caption: {WEIGHT: 0.1}
  msvd_retrieval: {WEIGHT: 0.1}
  daquar: {WEIGHT: 1}
  wikitext2: {WEIGHT: 2}
  sst2: {WEIGHT: 2}

SOLVER:
  MAX_ITER: 2000
  TASKS_PER_STEP: 3
  NORMALIZE_TASK_GRADIENTS: true
  LOG_PERIOD: 100
