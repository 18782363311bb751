# Sentence and sentence-pair classification by prompt.
_BASE_: [../models/micro.yaml, ../tasks/sst2.yaml, ../tasks/mrpc.yaml, ../tasks/rte.yaml]
