"""Image towers from timm's `VisionTransformer`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uniperceiver.errors import InputError, reason_of
from uniperceiver.families import preprocessing
from uniperceiver.families.family import ImageTower, activation, refuse, side_of
from uniperceiver.families.weights import Checkpoint, Names, Weights
from uniperceiver.hub import Repository, hub_error
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.layers.head import Pool
from uniperceiver.model import ImageConfig, TowerConfig

_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_new", "QuickGELU": "quick_gelu", "ReLU": "relu"}
_POOLS: dict[str, Pool] = {"token": "lead", "avg": "mean", "map": "attention"}
_BLOCK = {"norm1": "norm1", "qkv": "attn.qkv", "out": "attn.proj"}
_BLOCK |= {"norm2": "norm2", "mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2"}
_SCALES = {"scale1": "ls1.gamma", "scale2": "ls2.gamma"}
_POOL = {"q": "q", "kv": "kv", "out": "proj", "norm": "norm", "mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2"}


def is_timm_name(name: str) -> bool:
    if "/" in name or Path(name).exists():
        return False
    import timm

    return timm.is_model(name)


def image_tower(name: str, repository: Repository | None, size: int | None) -> ImageTower:
    """The model in a `repository`, or else the one that timm knows as `name`."""
    with torch.device("meta"):
        outline = _create(name, repository, pretrained=False)
    _check_blocks(name, outline)
    pooling = outline.global_pool or ("token" if outline.has_class_token else "avg")
    _check_ends(name, outline, pooling)

    format, block, width = _format(name, outline.pretrained_cfg, size), outline.blocks[0], outline.embed_dim
    patch = side_of(name, "patch size", outline.patch_embed.patch_size)
    pads = outline.patch_embed.dynamic_img_pad and format.size % patch
    refuse(name, {f"it pads images whose side, here {format.size}, is not a multiple of {patch}": pads})
    act = type(block.mlp.act).__name__
    tower = TowerConfig(
        mlp_ratio=block.mlp.fc1.out_features / width,
        activation=activation(name, _ACTIVATIONS.get(act, act)),
        norm_eps=block.norm1.eps,
        layer_scale=float(_present(block.ls1)),
        norm_after_pool=pooling == "avg" and _present(outline.fc_norm),
    )
    config = ImageConfig(
        size=format.size,
        patch=patch,
        tower=tower,
        lead_tokens=outline.num_prefix_tokens,
        embed_norm=_present(outline.norm_pre),
        pool=_POOLS[pooling],
    )

    ends = {"embeddings.patches": "patch_embed.proj", "head.norm": "norm" if _present(outline.norm) else "fc_norm"}
    ends |= {"embeddings.norm": "norm_pre"} if config.embed_norm else {}
    ends |= {f"head.attention.{ours}": f"attn_pool.{theirs}" for ours, theirs in _POOL.items() if pooling == "map"}
    names = Names("", "blocks", {**_BLOCK, **_SCALES} if tower.layer_scale else _BLOCK, ends, unbiased=("",))

    def read() -> Weights:
        stored = Checkpoint(name, _create(name, repository, pretrained=True).state_dict())
        weights = stored.take(names, len(outline.blocks))
        weights |= {"head.attention.query": stored["attn_pool.latent"][0]} if pooling == "map" else {}
        return weights | _positions(stored, config, width, lead_has_positions=not outline.no_embed_class)

    return ImageTower(name, width, len(outline.blocks), block.attn.num_heads, read, config, format)


def _create(name: str, repository: Repository | None, *, pretrained: bool) -> Any:
    import timm

    if repository and pretrained:
        repository.weight_files()
    try:
        with torch.random.fork_rng(devices=[]):  # timm draws initial weights before it loads the real ones.
            return timm.create_model(f"local-dir:{repository.folder}" if repository else name, pretrained=pretrained)
    except Exception as error:  # The hub client's errors have no common base, and timm's are bare.
        if type(error).__module__.startswith("huggingface_hub"):
            raise hub_error(name, error) from error
        raise InputError(f"timm could not load {name}: {reason_of(error)}") from error


def _present(module: nn.Module | None) -> bool:
    return module is not None and not isinstance(module, nn.Identity)


def _check_blocks(name: str, model: Any) -> None:
    from timm.layers import Attention, Mlp
    from timm.models.vision_transformer import Block, ResPostBlock, VisionTransformer

    refuse(name, {"it has rotary positions": getattr(model, "rope", None) is not None})
    refuse(
        name, {f"it is a {type(model).__name__}, not a plain VisionTransformer": type(model) is not VisionTransformer}
    )
    block = model.blocks[0]
    refuse(name, {"its blocks are post-norm": isinstance(block, ResPostBlock)})
    refuse(name, {f"its blocks are {type(block).__name__}s, not plain pre-norm ones": type(block) is not Block})
    extra = sorted({key.rpartition(".")[0] for key in block.state_dict()} - {*_BLOCK.values(), "ls1", "ls2"})
    problems: dict[str, object] = {
        f"its attention is a {type(block.attn).__name__}": type(block.attn) is not Attention,
        "it normalises queries and keys (qk-norm)": _present(getattr(block.attn, "q_norm", None)),
        "its MLPs are gated (SwiGLU)": type(block.mlp) is not Mlp,
        f"its norms are {type(block.norm1).__name__}, not LayerNorm": not isinstance(block.norm1, nn.LayerNorm),
        f"its blocks have parts that ours lack ({', '.join(extra)})": extra,
    }
    refuse(name, problems)


def _check_ends(name: str, model: Any, pooling: str) -> None:
    from timm.layers import PatchEmbed

    stem = model.patch_embed
    # Our mean leaves the leads out, and our attention pool reads them.
    other_rows = model.num_prefix_tokens and pooling == ("avg" if model.pool_include_prefix else "map")
    problems: dict[str, object] = {
        "its patches come from more than one convolution": type(stem) is not PatchEmbed or _present(stem.norm),
        f"it pools by {pooling}": pooling not in _POOLS,
        f"its {pooling} pooling treats class and register tokens differently from ours": other_rows,
        "it has no final norm": not (_present(model.norm) or _present(model.fc_norm)),
        "it has a norm after its attention pooling": pooling == "map" and _present(model.fc_norm),
    }
    refuse(name, problems)
    refuse(name, {f"it reads {stem.proj.in_channels} channels, not 3": stem.proj.in_channels != 3})
    side_of(name, "image size", stem.img_size)


def _format(name: str, settings: dict[str, Any], size: int | None) -> ImageFormat:
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg=settings)
    refuse(name, {"its preprocessing adds a border to images": data["crop_mode"] == "border"})
    return ImageFormat(
        size=side_of(name, "image size", data["input_size"][1:]) if size is None else size,
        mean=tuple(map(float, data["mean"])),
        std=tuple(map(float, data["std"])),
        resize="squash" if data["crop_mode"] == "squash" else "crop",
        interpolation=preprocessing.interpolation(name, data["interpolation"]),
        crop=float(data["crop_pct"]),
    )


def _positions(stored: Checkpoint, config: ImageConfig, width: int, *, lead_has_positions: bool) -> Weights:
    grid, leads = config.size // config.patch, config.lead_tokens
    weights = {"embeddings.spatial": torch.zeros(grid * grid, width)}
    lead_positions: Tensor | float = 0.0
    if "pos_embed" in stored:
        table = stored["pos_embed"][0]
        if lead_has_positions:
            lead_positions, table = table[:leads], table[leads:]
        weights["embeddings.spatial"] = stored.positions(table, grid, antialias=True)
    if leads:
        tokens = [stored[key][0] for key in ("cls_token", "reg_token") if key in stored]
        weights["embeddings.lead"] = torch.cat(tokens) + lead_positions
    return weights
