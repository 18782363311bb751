# Captioning and retrieval of clips.
_BASE_: [../models/micro.yaml, ../tasks/msvd.yaml]
