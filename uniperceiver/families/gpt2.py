"""GPT-2 as a text tower."""

from uniperceiver.families import preprocessing
from uniperceiver.families.family import Family, TextTower, activation, refuse, sizes
from uniperceiver.families.weights import Checkpoint, Names, Weights
from uniperceiver.hub import Repository
from uniperceiver.model import TowerConfig

_BLOCK = {"norm1": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj"}
_BLOCK |= {"norm2": "ln_2", "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}
_ENDS = {"embeddings.words": "wte.weight", "embeddings.positions": "wpe.weight", "head.norm": "ln_f"}
NAMES = Names("transformer.", "h", _BLOCK, _ENDS)


def text_tower(repository: Repository) -> TextTower:
    name, theirs = repository.name, repository.config()
    rescaled = theirs.scale_attn_by_inverse_layer_idx or not theirs.scale_attn_weights
    refuse(name, {"its attention scores are not scaled by the head width alone": rescaled})
    refuse(name, {"its blocks have cross-attention": theirs.add_cross_attention})
    ratio = theirs.n_inner / theirs.n_embd if theirs.n_inner else 4.0
    tower = TowerConfig(ratio, activation(name, theirs.activation_function), theirs.layer_norm_epsilon)

    def read() -> Weights:
        stored = Checkpoint.of(repository, NAMES.prefix)
        # GPT-2 stores its matrices as [in, out].
        weights = {
            key: x.t() if key.startswith("blocks.") else x for key, x in stored.take(NAMES, theirs.n_layer).items()
        }
        return weights | stored.output_words(weights["embeddings.words"], tied=theirs.tie_word_embeddings)

    config = preprocessing.text_config(theirs, tower)
    return TextTower(*sizes(name, theirs), read, config, preprocessing.tokenizer(repository))


TYPES = {"gpt2": Family(text=text_tower)}
