"""Builds the blocks and heads that a `ModelConfig` describes."""

import torch
import torch.nn.functional as F
from torch import nn

from uniperceiver.layers.block import Block, Branch
from uniperceiver.layers.head import AttentionPool, Connector, Head
from uniperceiver.model.config import ModelConfig, TowerConfig
from uniperceiver.moe import MLP, Capacity, Dense, DynamicPadding, FusedExperts, TokenMoE
from uniperceiver.moe.fused import Projection
from uniperceiver.moe.matmul import Matmul, linear
from uniperceiver.segments import Modality


def build_block(config: ModelConfig, layer: int) -> Block:
    towers = {config.tower_name(modality): modality for modality in config.modalities_in(layer)}
    lengths = {
        "input": config.prompts.input_length,
        "target": config.prompts.target_length * (not config.prompts.shared),
    }
    ramp = 1.0 if config.constant_drop_path else layer / max(config.depth - 1, 1)
    return Block(
        {
            name: _build_branch(config, modality, config.has_experts(layer, modality))
            for name, modality in towers.items()
        },
        config.width,
        prompts={side: length for side, length in lengths.items() if length},
        dropout=config.dropout,
        drop_path=config.drop_path * ramp,
        normalize_image=config.image.normalize_memory and layer >= config.text.first_layer,
    )


def build_norm(tower: TowerConfig, width: int) -> nn.Module:
    return (nn.RMSNorm if tower.norm == "rms" else nn.LayerNorm)(width, tower.norm_eps)


def matmul_for(config: ModelConfig, modality: Modality) -> Matmul:
    """Pretrained weights magnify rounding past 1e-4, so a tower multiplies as its source does."""
    return linear if config.side(modality).tower is None else F.linear


def _build_branch(config: ModelConfig, modality: Modality, routed: bool) -> Branch:
    tower, shape, experts = config.tower(modality), config.shape(modality), config.experts
    width, inner = shape.width, round(shape.width * tower.mlp_ratio)
    folded = len(experts.folded_in(config.tower_name(modality)))

    def projection(inputs: int, outputs: int, wanted: bool) -> Projection:
        built: Projection
        if not (routed and wanted) or experts.by_token:
            built = Dense(inputs, outputs, tower.bias)
        elif experts.folded:
            built = FusedExperts(inputs, outputs, folded, bias=tower.bias, keep_fp32=experts.rank > 0)
        else:
            ranks = [experts.rank_of(at // experts.num_experts) for at in range(experts.total)]
            half = torch.float16 if experts.merge_in_half else None
            built = FusedExperts(
                inputs, outputs, experts.total, base=experts.base, rank=ranks, bias=tower.bias, merge_dtype=half
            )
        built.matmul = matmul_for(config, modality)
        return built

    mlp: MLP | TokenMoE
    if routed and experts.by_token:
        mlp = _build_token_experts(config)
    else:
        mlp = MLP(
            projection(width, inner * (1 + tower.gated_mlp), experts.mlp),
            projection(inner, width, experts.mlp),
            tower.activation,
            gated=tower.gated_mlp,
            norm=nn.LayerNorm(inner, tower.norm_eps) if tower.sub_norm else None,
            activation_dropout=tower.activation_dropout,
        )
    return Branch(
        projection(width, sum(shape.qkv), experts.attention),
        projection(shape.qkv[0], width, experts.attention),
        mlp,
        (build_norm(tower, width), build_norm(tower, width)),
        width=width,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_width=shape.head_width,
        layer_scale=tower.layer_scale > 0,
    )


def _build_token_experts(config: ModelConfig) -> TokenMoE:
    tower, experts, token = config.shared, config.experts, config.experts.token
    capacity: Capacity | DynamicPadding | None = None
    if token.capacity == "padded":
        capacity = DynamicPadding(period=token.padding_period, history=token.padding_history)
    elif token.capacity != "dropless":
        capacity = Capacity(token.capacity_factor, token.min_capacity, token.priority, token.capacity == "global")
    return TokenMoE(
        config.width,
        max(round(config.width * (token.mlp_ratio or tower.mlp_ratio)), 1),
        experts.num_experts,
        experts.top_k,
        router="context" if experts.router == "context" else "token",
        activation=tower.activation,
        gated=tower.gated_mlp,
        sub_norm=tower.sub_norm,
        norm_eps=tower.norm_eps,
        activation_dropout=tower.activation_dropout,
        shared_experts=token.shared_experts,
        shared_gate=token.shared_gate,
        noise=token.noise,
        random_routing=token.random_routing,
        capacity=capacity,
        seed=0,  # The model draws all its weights afterwards, and must leave the ambient generator alone.
    )


def build_head(config: ModelConfig, modality: Modality) -> Head:
    tower, (width, heads, _, _) = config.tower(modality), config.shape(modality)
    attention = None
    if config.side(modality).pool == "attention":
        attention = AttentionPool(width, heads, round(width * tower.mlp_ratio), tower.activation, tower.norm_eps)
    projection = Dense(config.pooled_width(modality), config.features) if tower.projection else nn.Identity()
    norm = build_norm(tower, width) if tower.final_norm else nn.Identity()
    return Head(norm, projection, attention, norm_after_pool=tower.norm_after_pool)


def build_connector(config: ModelConfig) -> Connector:
    image, width = config.image, config.shape("image").width
    norm = build_norm(config.tower("image"), width)
    return Connector(norm, width, config.shape("text").width, image.size // image.patch, image.connector)
