"""The base MoE in its published shape, with random weights."""

import torch

from uniperceiver import UniPerceiver
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import ExpertConfig, ModelConfig, TowerConfig

CONFIG = ModelConfig(
    shared=TowerConfig(layer_scale=1e-3, final_norm=False, projection=False),
    experts=ExpertConfig("attribute", layers=tuple(range(0, 12, 2))),
    lead="marker",
    share_embed_norm=True,
    captions="probe",
    vocabulary="encoded",
)


def base_model(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> UniPerceiver:
    """As loaded from a model folder, which stores the encoded vocabulary. Here that table is random too."""
    model = UniPerceiver(CONFIG).to(device, dtype).eval()
    model.vocabularies.adopt({"words": torch.randn(CONFIG.text.vocab_size, CONFIG.width)})
    return model


def processor() -> UniPerceiverProcessor:
    return UniPerceiverProcessor(ImageFormat(), TextTokenizer.train([], 259))
