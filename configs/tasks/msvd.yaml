# The captions file has no splits, so a quarter of its clips are held out: the same ones for both tasks.
TASKS:
  msvd_caption: &msvd
    TYPE: caption
    DATA: msvd/captions.json
    VAL_FRACTION: 0.25
    BATCH_SIZE: 8
    VIDEO: {FRAMES: 2}
  msvd_retrieval:
    <<: *msvd
    TYPE: retrieval
