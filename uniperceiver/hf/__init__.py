"""Importing this teaches the Auto classes of transformers, and so its pipelines, to load our models."""

from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForZeroShotImageClassification,
    AutoProcessor,
    AutoTokenizer,
)

from uniperceiver.hf.model import UniPerceiverConfig, UniPerceiverModel
from uniperceiver.hf.parts import ImageProcessor, Tokenizer
from uniperceiver.hf.processor import Processor

AutoConfig.register(UniPerceiverConfig.model_type, UniPerceiverConfig, exist_ok=True)
AutoModel.register(UniPerceiverConfig, UniPerceiverModel, exist_ok=True)
AutoModelForImageTextToText.register(UniPerceiverConfig, UniPerceiverModel, exist_ok=True)
AutoModelForZeroShotImageClassification.register(UniPerceiverConfig, UniPerceiverModel, exist_ok=True)
AutoProcessor.register(UniPerceiverConfig, Processor, exist_ok=True)
AutoImageProcessor.register(UniPerceiverConfig, ImageProcessor, exist_ok=True)
AutoTokenizer.register(UniPerceiverConfig, Tokenizer, exist_ok=True)
