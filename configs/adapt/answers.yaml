# Answers in the style of your own: uniperceiver train --config-file adapt/answers DATA my_photos/questions.csv
_BASE_: ../models/low_rank.yaml

MODEL:
  WEIGHTS: HuggingFaceTB/SmolVLM-256M-Instruct

TASKS:
  vqa:
    TYPE: vqa
    DTYPE: int8
    PROMPT: Give a very brief answer.
    BATCH_SIZE: 8
    VAL_LIMIT: 200
    DECODE: {BEAMS: 1}
