# Questions about indoor photos.
_BASE_: [../models/micro.yaml, ../tasks/daquar.yaml]
