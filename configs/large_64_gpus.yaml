# The large model with experts, planned for 8 machines of 8 GPUs in docs/scaling.md. It has never been run.
_BASE_: [models/large, models/experts]

TOKENIZER: {VOCAB_SIZE: 49411}

TASKS:
  classification:
    TYPE: classification
    DATA: imagenet
    BATCH_SIZE: 8192
    LABEL_SMOOTHING: 0.1
    AUGMENT: {MIN_SCALE: 0.08, FLIP: 0.5, MIXUP: 0.8, CUTMIX: 1}
  caption:
    TYPE: caption
    DATA: captions  # A folder of WebDataset shards.
    BATCH_SIZE: 8192
    CAPTIONS_PER_IMAGE: 1
  retrieval:
    TYPE: retrieval
    DATA: captions
    BATCH_SIZE: 8192
  masked_words:
    TYPE: masked_words
    DATA: text.txt
    BATCH_SIZE: 4096
    MAX_LENGTH: 256

SOLVER:
  MAX_ITER: 200000
  WARMUP_ITERS: 10000
  BASE_LR: 4e-4
  PRECISION: bf16
  CHECKPOINT_IN_BACKGROUND: true

# The 8 GPUs of a machine hold the 8 experts between them.
PARALLEL: {EXPERT: 8}
RECOMPUTE: {BLOCKS: -1}
