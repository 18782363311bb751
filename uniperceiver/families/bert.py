"""BERT-like models. Their blocks are post-norm, so only the word table and the tokenizer are taken."""

from uniperceiver.families import preprocessing
from uniperceiver.families.family import Family, TextTower, sizes
from uniperceiver.families.weights import Checkpoint, Weights
from uniperceiver.hub import Repository

_PREFIXES = {"bert": "bert.", "distilbert": "distilbert.", "mpnet": "mpnet."}
_PREFIXES |= dict.fromkeys(("roberta", "xlm-roberta", "camembert"), "roberta.")


def text_tower(repository: Repository) -> TextTower:
    theirs = repository.config()

    def read() -> Weights:
        stored = Checkpoint.of(repository, _PREFIXES[theirs.model_type])
        return {"embeddings.words": stored["embeddings.word_embeddings.weight"]}

    config = preprocessing.text_config(theirs, None)
    return TextTower(*sizes(repository.name, theirs), read, config, preprocessing.tokenizer(repository))


TYPES = dict.fromkeys(_PREFIXES, Family(text=text_tower))
