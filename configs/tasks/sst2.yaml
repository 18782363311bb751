TASKS:
  sst2:
    TYPE: text_classification
    DATA: glue/SST-2/train.tsv
    VAL_DATA: glue/SST-2/dev.tsv
    TEMPLATE: "{a} {end} it is {mask} ."
    LABELS: [0, 1]
    LABEL_TEXTS: [bad, wonderful]
    MAX_LENGTH: 64
