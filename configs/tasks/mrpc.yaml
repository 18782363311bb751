TASKS:
  mrpc:
    TYPE: text_classification
    DATA: glue/MRPC/train.tsv
    VAL_DATA: glue/MRPC/dev.tsv
    TEMPLATE: "{a_bare} . {mask} , {b}"
    LABELS: [0, 1]
    LABEL_TEXTS: [no, yes]
    MAX_LENGTH: 128
