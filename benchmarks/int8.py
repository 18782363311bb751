"""Encoding images with the base MoE, exported with int8, against timm's ViT-B/16 in fp32."""

from collections.abc import Callable
from pathlib import Path

import timm
import torch
from original_shape import base_model

from uniperceiver.errors import InputError
from uniperceiver.export import ExportedModel
from uniperceiver.export.writing import write_graphs
from uniperceiver.model.folding import fold_routes
from uniperceiver.segments import Route

IMAGES = 8


def contenders(device: torch.device, dtype: torch.dtype, scratch: Path) -> dict[str, Callable[[], object]]:
    if device.type != "cpu" or dtype != torch.float32:
        raise InputError("The int8 benchmark compares with fp32 on the CPU, where exported models run.")
    # Folded for retrieval, which gives the same image graph and spares encoding the vocabulary.
    routes = [Route.of("retrieval", side, reads=("image",), target=side == "text") for side in ("image", "text")]
    folder = scratch / "int8"
    folder.mkdir()
    write_graphs(fold_routes(base_model(), routes, ()), folder, int8=True)
    ours, peer = ExportedModel(folder), timm.create_model("vit_base_patch16_224").eval()
    pixels = torch.randn(IMAGES, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return {"ours": lambda: ours.get_image_features(pixels), "peer": torch.inference_mode()(lambda: peer(pixels))}
