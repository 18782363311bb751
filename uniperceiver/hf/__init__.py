"""Importing this teaches the Auto classes of transformers to load our model folders and hub ids."""

from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor

from uniperceiver.hf.model import UniPerceiverConfig, UniPerceiverModel
from uniperceiver.hf.processor import Processor

__all__ = ["Processor", "UniPerceiverConfig", "UniPerceiverModel"]

AutoConfig.register(UniPerceiverConfig.model_type, UniPerceiverConfig, exist_ok=True)
AutoModel.register(UniPerceiverConfig, UniPerceiverModel, exist_ok=True)
AutoModelForImageTextToText.register(UniPerceiverConfig, UniPerceiverModel, exist_ok=True)
AutoProcessor.register(UniPerceiverConfig, Processor, exist_ok=True)
