TASKS:
  rte:
    TYPE: text_classification
    DATA: glue/RTE/train.tsv
    VAL_DATA: glue/RTE/dev.tsv
    TEMPLATE: "{a_bare} ? {end} it is {mask} , {b}"
    LABELS: [not_entailment, entailment]
    LABEL_TEXTS: [no, yes]
    MAX_LENGTH: 128
