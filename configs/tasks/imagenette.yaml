TASKS:
  imagenette:
    TYPE: classification
    DATA: imagenette
    LABEL_SMOOTHING: 0.1
    AUGMENT: {MIN_SCALE: 0.4, FLIP: 0.5}
