# Actions in short clips, scored over several views.
_BASE_: [../models/micro.yaml, ../tasks/weizmann.yaml]
