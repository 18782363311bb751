TASKS:
  weizmann:
    TYPE: classification
    DATA: weizmann/labels.csv
    BATCH_SIZE: 8
    VIDEO: {FRAMES: 4, STRIDE: 6, VIEWS: 3}
