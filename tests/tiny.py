"""Small random models and inputs."""

from dataclasses import replace

import torch

from uniperceiver import UniPerceiver
from uniperceiver.generation.loop import Decoder
from uniperceiver.model import ChatConfig, ExpertConfig, ImageConfig, ModelConfig, PromptConfig, TextConfig, TowerConfig
from uniperceiver.model.encoder import evaluating

END, MARKER, WORDS = 1, 2, 12

CONFIG = ModelConfig(
    width=16,
    depth=3,
    heads=2,
    image=ImageConfig(size=16, patch=8),
    text=TextConfig(vocab_size=WORDS, max_length=24, end_id=END, marker_id=MARKER),
    experts=ExpertConfig("attribute", num_experts=4, top_k=2, layers=(0, 2), tasks=("caption", "retrieval")),
)

LLAMA = TowerConfig(
    1.5, "silu", projection=False, gated_mlp=True, heads=4, kv_heads=2, head_width=6, norm="rms", bias=False,
    rotary=(1.0, 0.1, 0.01),
)  # fmt: skip
CHAT = replace(
    CONFIG,
    image=ImageConfig(size=16, patch=4, tower=TowerConfig(width=12, heads=3), lead_tokens=0, pool="mean", connector=2),
    text=replace(CONFIG.text, tower=LLAMA, first_layer=1, causal=True, lead_tokens=0, pool="mean", untied=True),
    chat=ChatConfig(opening=(3, 4), before_image=(5,), after_image=(6,), closing=(7, 8)),
    experts=ExpertConfig("task", 2, layers=(0, 1, 2), rank=2, towers=("text",), stages=(("caption",),) * 2),
)

VARIANTS = {
    "dense": replace(CONFIG, experts=ExpertConfig()),
    "next_token": CONFIG,
    "probe_encoded": replace(CONFIG, captions="probe", vocabulary="encoded", lead="marker", share_embed_norm=True),
    "top1_task": replace(CONFIG, captions="probe", experts=replace(CONFIG.experts, router="task", top_k=1)),
    "top3_modality": replace(
        CONFIG, experts=replace(CONFIG.experts, router="modality", top_k=3, share_mlp_decision=False)
    ),
    "prompts": replace(CONFIG, captions="probe", prompts=PromptConfig(input_length=3, target_length=2, marker=True)),
    "late_text": replace(
        CONFIG,
        image=replace(CONFIG.image, tower=TowerConfig(layer_scale=0.5), normalize_memory=True, pool="lead_mean"),
        text=replace(CONFIG.text, first_layer=1),
    ),
    "token": replace(CONFIG, experts=replace(CONFIG.experts, router="token"), shared=TowerConfig(gated_mlp=True)),
    "context": replace(CONFIG, captions="probe", experts=replace(CONFIG.experts, router="context", top_k=1)),
    "late_image": replace(CONFIG, image=replace(CONFIG.image, first_layer=1)),
    "differences": replace(CONFIG, experts=replace(CONFIG.experts, base=True)),
    "low_rank": replace(CONFIG, experts=replace(CONFIG.experts, rank=2)),
    "chat": CHAT,
}


def model(config=CONFIG, seed=0):
    """In evaluation mode, with every parameter moved off its initial value so that none is 0 or 1."""
    built = UniPerceiver(config, seed=seed).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in built.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.2)
    return built


def pixels(count, seed=0, size=16):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(seed))


def words(count, length, seed=0):
    return torch.randint(3, WORDS, (count, length), generator=torch.Generator().manual_seed(seed))


def hidden_states(model, segments):
    """[layers + 1, B, L, D]: the whole sequence before the first block and after each, from any connector on."""
    encoder = model.encoder
    routing, begun, first = encoder.gates(segment.route for segment in segments), encoder.begin(segments), 0
    if encoder.connector is not None:
        first = encoder.config.text.first_layer
        begun = encoder.connect(encoder.advance(begun, routing, layers=range(first)))
    passes = [replace(begun, wanted="all")]
    for layer in range(first, encoder.config.depth):
        passes.append(encoder.advance(passes[-1], routing, layers=range(layer, layer + 1)))
    return torch.stack([torch.cat([x for x in each.states if x is not None], dim=1) for each in passes])


def log_likelihoods(model, pixel_values, texts, card, prompt_ids=None):
    """[B, texts]: the log-probability that `generate` writes each of these token sequences."""
    with evaluating(model):
        prefix = model.prefix(pixel_values, prompt_ids, card)
        return Decoder(model.encoder, card.route_name, model.word_scorer(card)).log_likelihoods(prefix, texts)
