"""From the model keys to a starting point, and from that and an architecture to a model with its weights."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from uniperceiver.checkpoint.adapt import adapt_weights
from uniperceiver.config.load import Config, from_keys, load_config
from uniperceiver.errors import InputError
from uniperceiver.families.family import Pretrained
from uniperceiver.families.original.preprocessing import original_image_format, original_tokenizer
from uniperceiver.families.original.weights import read_original_weights
from uniperceiver.families.table import load_towers
from uniperceiver.inference.devices import pick_device, total_memory
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading import storage
from uniperceiver.loading.adapters import starting_shares
from uniperceiver.loading.locating import find_folder, lineage
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.loading.storage import Reference
from uniperceiver.model import ModelConfig
from uniperceiver.model.network import classifier_weight
from uniperceiver.model.roles import Role, initial_value
from uniperceiver.parallel import Mesh, Parallelism, Recompute, ShardedModel, parallelize
from uniperceiver.run.architecture import changed_keys
from uniperceiver.run.resuming import read_setup
from uniperceiver.training.parameters import freeze
from uniperceiver.training.resume import is_checkpoint, read_checkpoint

logger = logging.getLogger(__name__)


def is_original_file(weights: str | None) -> bool:
    return weights is not None and (Path(weights).expanduser().is_file() or Path(weights).suffix in (".pth", ".pt"))


def load_start(config: Config) -> Pretrained:
    """What the run starts from. An original checkpoint's tensors come later, when the config has described them."""
    init, weights = config.MODEL.INIT, config.MODEL.WEIGHTS
    if is_checkpoint(weights):
        return _checkpoint_start(Path(weights).expanduser().resolve())
    if weights is not None and not is_original_file(weights):
        folder = find_folder(weights)
        stored, processor = storage.read(lineage(folder)), UniPerceiverProcessor.from_pretrained(folder)
        name = source.name if (source := Reference.of(folder)) else folder
        logger.info("Starting from %s%s.", name, ", in place of MODEL.INIT" if init.IMAGE or init.TEXT else "")
        return Pretrained(
            stored.config, stored.weights, processor.image_format, processor.tokenizer, stored.vocabularies, folder
        )
    if weights is None and (init.IMAGE or init.TEXT):
        return load_towers(image=init.IMAGE, text=init.TEXT, image_size=config.MODEL.IMAGE.SIZE)
    if weights is not None or config.TOKENIZER.NAME == "original":
        return Pretrained(image_format=original_image_format(ModelConfig.image.size))
    return Pretrained()


def _checkpoint_start(path: Path) -> Pretrained:
    """A checkpoint holds only the weights that were trained. The rest are made as its run made them."""
    run = path.parent.parent
    architecture, processor = read_setup(run)
    config = load_config(run / "config.yaml")
    _, frozen = build_model(config, load_start(config), architecture, training=True)
    checkpoint = read_checkpoint(path)
    trained = checkpoint.tensors["average"] or checkpoint.tensors["weights"]
    weights = {name: trained[name] if name in trained else frozen(name) for name in frozen.roles}
    logger.info("Starting from step %d of the run in %s.", checkpoint.step, run)
    return Pretrained(architecture, weights, processor.image_format, processor.tokenizer)


def build_tokenizer(config: Config, start: Pretrained, texts: Iterable[str]) -> TextTokenizer:
    keys = config.TOKENIZER
    if start.tokenizer is not None:
        if keys.NAME not in (None, "original"):
            logger.warning("TOKENIZER.NAME is passed over: the starting model's word table needs its own tokenizer.")
        return start.tokenizer
    if keys.NAME == "original" or (keys.NAME is None and is_original_file(config.MODEL.WEIGHTS)):
        return original_tokenizer(None if keys.BPE is None else Path(keys.BPE))
    if keys.NAME is not None:
        return TextTokenizer.named(keys.NAME)
    return TextTokenizer.train(texts, keys.VOCAB_SIZE, lowercase=keys.LOWERCASE)


@dataclass(frozen=True)
class StartingWeights:
    """Gives each whole parameter by name: the starting point's, or else a newly initialised one."""

    architecture: ModelConfig
    roles: Mapping[str, Role]
    tensors: Mapping[str, Tensor]
    vocabularies: dict[str, Tensor]
    seed: int

    def __call__(self, name: str) -> Tensor:
        if name in self.tensors:
            return self.tensors[name]
        shares = starting_shares(self.architecture.experts) if self.roles[name].attribute == "shares" else None
        return initial_value(self.architecture, name, self.roles[name], self.seed) if shares is None else shares


def build_model(
    config: Config, start: Pretrained, architecture: ModelConfig, *, training: bool
) -> tuple[UniPerceiver, StartingWeights]:
    """The model on the meta device, with its frozen parameters marked, and the weights that will fill it."""
    tensors = _inherited_tensors(config, start, architecture, training)
    model = UniPerceiver.outline(architecture, tensors).eval()
    freeze(model, config.MODEL.FREEZE, config.MODEL.TRAIN_ONLY)
    own = {classifier_weight(name) for name, keys in config.TASKS.items() if keys.WEIGHT}
    for name, role in model.roles.items() if architecture.experts.stages else ():
        # Earlier tasks depend on all that the model came with, and on frame positions that a tower's source lacks.
        if (name in tensors and name not in own) or (role.attribute == "temporal" and architecture.image.tower):
            model.get_parameter(name).requires_grad_(False)
    unchanged = replace(architecture, tasks=(), temperatures=()) == replace(start.config, tasks=(), temperatures=())
    vocabularies = start.vocabularies if unchanged else {}
    return model, StartingWeights(architecture, model.roles, tensors, vocabularies, config.SEED)


def load_weights(
    config: Config, model: UniPerceiver, weights: StartingWeights, device: torch.device | None, *, training: bool
) -> ShardedModel:
    """Make a model on the meta device into this rank's share of it. With no `device`, it stays whole."""
    plan = None if device is None else from_keys(Parallelism, config.PARALLEL).for_model(model.config)
    mesh = Mesh(plan, device or pick_device(config.MODEL.DEVICE), timedelta(seconds=config.PARALLEL.TIMEOUT))
    _check_fits(model, mesh, training=training)
    sharded = parallelize(model, mesh, recompute=from_keys(Recompute, config.RECOMPUTE), weights=weights)
    with torch.no_grad():
        sharded.call(model.vocabularies.adopt, weights.vocabularies)
    return sharded


def _check_fits(model: UniPerceiver, mesh: Mesh, *, training: bool) -> None:
    """By a lower bound: an even share of the weights and, for those that learn, of a gradient and two moments."""
    sizes = [(each.numel(), training and each.requires_grad) for each in model.parameters()]
    needed = sum(4 * size * (4 if learns else 1) for size, learns in sizes) / mesh.plan.fewest_ranks
    if needed > (memory := total_memory(mesh.device)):
        raise InputError(
            f"This model has {sum(size for size, _ in sizes) / 1e6:,.0f}M parameters, and needs at least "
            f"{needed / 1e9:,.1f} GB where {mesh.device} has {memory / 1e9:,.1f}. Lower MODEL.WIDTH, MODEL.DEPTH or "
            "MOE.NUM_EXPERTS, train less of it with MODEL.FREEZE, or split it with PARALLEL.SHARD."
        )


def base_folder(config: Config, start: Path | None, names: Collection[str]) -> Path | None:
    """The model folder, if any, that a result with these parameters refers to for those that it does not train."""
    if start is None or not (config.MODEL.TRAIN_ONLY or config.MOE.RANK or storage.read_config(start).experts.stages):
        return None
    base = lineage(start)[-1]
    if base.name == "best" and not (base.parent / "model").exists():  # A run that is under way will replace it.
        return None
    inherited = UniPerceiver.outline(storage.read_config(base)).state_dict()
    return base if all(name in names for name in inherited) else None


def _inherited_tensors(config: Config, start: Pretrained, described: ModelConfig, training: bool) -> dict[str, Tensor]:
    """The tensors that the model takes from its starting point. It initialises the rest."""
    keys, weights = config.MODEL, config.MODEL.WEIGHTS
    if weights is None:
        _check_towers(start, described)
        return start.weights
    if is_original_file(weights):
        path = Path(weights).expanduser()
        return read_original_weights(path, described, add_visual_type=keys.ADD_VISUAL_TYPE, allow_new=training)
    adds_experts = bool(described.experts.stages)
    if changes := [line for line in changed_keys(start.config, described) if not adds_experts or "MOE." not in line]:
        logger.warning("The config changes the model in %s: %s.", weights, "; ".join(changes))
    return adapt_weights(
        start.weights, start.config, described, weights, partial=keys.PARTIAL_WEIGHTS, seed=config.SEED
    )


def _check_towers(start: Pretrained, described: ModelConfig) -> None:
    """Some keys would change what a pretrained tower computes without changing the shape of any weight."""
    towers = [side for side in ("image", "text") if start.config.side(side).tower is not None]
    fixed = {"MODEL.WIDTH": "width", "MODEL.DEPTH": "depth", "MODEL.HEADS": "heads"} if towers else {}
    fixed |= {f"MODEL.{side.upper()}.FIRST_LAYER": f"{side}.first_layer" for side in towers}
    for name, field in fixed.items():
        theirs, ours = (reduce(getattr, field.split("."), each) for each in (start.config, described))
        if theirs != ours:
            raise InputError(f"{name} is {ours}, but the MODEL.INIT source fixes it at {theirs}. Leave the key out.")
