# Masked language modelling on plain text.
_BASE_: [../models/micro.yaml, ../tasks/wikitext2.yaml]
