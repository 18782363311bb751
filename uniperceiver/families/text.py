"""Text towers from transformers: GPT-2, Llama, CLIP and SigLIP, and the word table of a BERT-like model."""

from dataclasses import replace
from typing import Any

from uniperceiver.errors import InputError
from uniperceiver.families import llama, preprocessing
from uniperceiver.families.conversion import Checkpoint
from uniperceiver.families.repository import Repository
from uniperceiver.families.source import TextSource, Weights, activation, refuse
from uniperceiver.model import TextConfig, TowerConfig

# For each model type, its family and what a larger model puts before the names of its weights.
_FAMILIES = {
    "gpt2": ("gpt2", "transformer"),
    "llama": ("llama", "model"),
    "clip": ("clip", "text_model"),
    "clip_text_model": ("clip", "text_model"),
    "siglip": ("siglip", "text_model"),
    "siglip_text_model": ("siglip", "text_model"),
    "bert": ("bert", "bert"),
    "distilbert": ("bert", "distilbert"),
    "roberta": ("bert", "roberta"),
    "xlm-roberta": ("bert", "roberta"),
    "camembert": ("bert", "roberta"),
    "mpnet": ("bert", "mpnet"),
}


def text_source(repository: Repository) -> TextSource:
    whole = repository.config("text", _FAMILIES)
    name, theirs = repository.name, getattr(whole, "text_config", whole)
    family, prefix = _FAMILIES[whole.model_type]
    config = TextConfig(vocab_size=theirs.vocab_size)
    if family == "llama":
        config = llama.text_config(name, theirs, tied=theirs.tie_word_embeddings)
    elif family != "bert":
        config = replace(
            config,
            max_length=theirs.max_position_embeddings,
            causal=family != "siglip",
            tower=_gpt2_tower(name, theirs) if family == "gpt2" else _contrastive_tower(name, theirs),
            lead_tokens=0,
            embed_norm=False,
            pool="last",
        )
    tokenizer = preprocessing.tokenizer(repository, family, config.max_length)
    if tokenizer is None:
        end, marker = _special_ids(family, theirs)
    elif len(tokenizer) > config.vocab_size:
        raise InputError(f"The tokenizer of {name} has {len(tokenizer)} tokens, but its model {config.vocab_size}.")
    else:
        end, marker = tokenizer.format.end_id, tokenizer.format.marker_id
    config, depth = replace(config, end_id=end, marker_id=marker), theirs.num_hidden_layers

    def read() -> Weights:
        stored = Checkpoint(name, repository.tensors(), prefix)
        if family == "bert":
            return {"embeddings.words": stored["embeddings.word_embeddings.weight"]}
        if family == "gpt2":
            return _gpt2(stored, depth)
        if family == "llama":
            return llama.weights(stored, config, depth)
        return {
            "embeddings.words": stored["embeddings.token_embedding.weight"],
            "embeddings.positions": stored["embeddings.position_embedding.weight"],
            **stored.blocks(depth),
            **stored.layer("head.norm", "final_layer_norm"),
            **stored.contrastive_head("text_projection" if family == "clip" else "head"),
        }

    return TextSource(name, theirs.hidden_size, depth, theirs.num_attention_heads, read, config, tokenizer)


def _gpt2_tower(name: str, theirs: Any) -> TowerConfig:
    refuse(
        name,
        {
            "its attention scores are not scaled by the head width alone": (
                theirs.scale_attn_by_inverse_layer_idx or not theirs.scale_attn_weights
            ),
            "its blocks have cross-attention": theirs.add_cross_attention,
            "its output layer is not its word table": not theirs.tie_word_embeddings,
        },
    )
    return TowerConfig(
        mlp_ratio=theirs.n_inner / theirs.n_embd if theirs.n_inner else 4.0,
        activation=activation(name, theirs.activation_function),
        norm_eps=theirs.layer_norm_epsilon,
    )


def _contrastive_tower(name: str, theirs: Any) -> TowerConfig:
    return TowerConfig(
        mlp_ratio=theirs.intermediate_size / theirs.hidden_size,
        activation=activation(name, theirs.hidden_act),
        norm_eps=theirs.layer_norm_eps,
    )


def _special_ids(family: str, theirs: Any) -> tuple[int, int]:
    """The end and marker tokens, as far as a config alone tells them."""
    last = theirs.vocab_size - 1
    end, start = getattr(theirs, "eos_token_id", None), getattr(theirs, "bos_token_id", None)
    if family == "clip" and end == 2:  # The first CLIP configs held wrong ids, which transformers knows by this one.
        return last, last - 1
    if family == "siglip":  # Its config inherits CLIP's ids. Its texts end in the token that pads them.
        end, start = theirs.pad_token_id, None
    end = end if isinstance(end, int) and 0 <= end <= last else last
    return end, start if isinstance(start, int) and 0 <= start <= last else end


def _gpt2(stored: Checkpoint, depth: int) -> Weights:
    return {
        "embeddings.words": stored["wte.weight"],
        "embeddings.positions": stored["wpe.weight"],
        # GPT-2 stores its matrices as [in, out].
        **{name: value.t() for name, value in stored.blocks(depth).items()},
        **stored.layer("head.norm", "ln_f"),
    }
