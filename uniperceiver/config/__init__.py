"""The edge: YAML is merged, checked and frozen here, and only `run` and the commands read the result."""

from uniperceiver.config.load import load_config as load_config
from uniperceiver.lazy import lazy_names

__getattr__ = lazy_names(__name__, {"train": "uniperceiver.run.train"})
