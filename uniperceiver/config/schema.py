"""Every config key, with its type, default and meaning. `docs/config.md` is generated from here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, get_args

from uniperceiver.config.values import Key
from uniperceiver.model import ModelConfig
from uniperceiver.moe.capacity import Priority
from uniperceiver.moe.mlp import Activation

_VISUAL = ("caption", "retrieval", "classification", "vqa", "fields")
_CLASSIFYING = ("classification", "text_classification")
_GENERATING = ("caption", "vqa")
_EVERY = {"all": 1, "every_other": 2, "every_fourth": 4}


def _model(field: str, doc: str, choices: tuple[str, ...] = (), low: float = 0, high: float = 2**20) -> Key:
    default: Any = reduce(getattr, field.split("."), ModelConfig())
    return Key(type(default), default, doc, choices, low, high, field=field)


def _modality(name: str, pools: tuple[str, ...]) -> dict[str, Key]:
    prefix = f"MODEL.{name.upper()}"
    return {
        f"{prefix}.FIRST_LAYER": _model(f"{name}.first_layer", f"The layer at which {name} enters the stack."),
        f"{prefix}.POOL": _model(f"{name}.pool", "How a sequence becomes one feature.", pools),
        f"{prefix}.FEATURE_DROPOUT": _model(
            f"{name}.feature_dropout", "Dropout on that feature, before its projection.", high=0.99
        ),
    }


# fmt: off
KEYS: dict[str, Key] = {
    "OUTPUT_DIR": Key(str, None, "Where the run is written. By default `runs/<name of the config>`."),
    "DATA_ROOT": Key(str, ".", "Where relative data paths start."),
    "DATA": Key(str, None, "The `DATA` of every task that names none."),
    "MEDIA": Key(str, None, "The `MEDIA` of those tasks."),
    "NAME": Key(str, None, "The name of the task that the config trains. Giving the name of an earlier task continues that one."),
    "SEED": Key(int, 0, "Fixes initial weights, the order of data, augmentation, dropout and gate noise."),

    "MODEL.DEVICE": Key(str, None, "By default the GPU if there is one."),
    "MODEL.WEIGHTS": Key(str, None, "What to start from: a model folder, a Hugging Face id (`id@revision` pins it), a run's checkpoint, or a `.pth` file of the original."),
    "MODEL.PARTIAL_WEIGHTS": Key(bool, False, "Leave out stored tensors that do not fit, rather than stop."),
    "MODEL.ADD_VISUAL_TYPE": Key(bool, None, "For a `.pth` file: add its visual type row to the patch bias."),
    "MODEL.INIT.IMAGE": Key(str, None, "A Hugging Face or timm name, or a folder, that fills the image tower."),
    "MODEL.INIT.TEXT": Key(str, None, "The same for the text tower, or for the word table alone if it is BERT-like."),
    "MODEL.FREEZE": Key(str, [], "Parameters to keep as they are: `image`, `text`, or parts of their names."),
    "MODEL.TRAIN_ONLY": Key(str, [], "If given, only these are trained and saved. Written like `FREEZE`."),
    "MODEL.WIDTH": _model("width", "The width of the hidden states.", low=1, high=65536),
    "MODEL.DEPTH": _model("depth", "The number of blocks.", low=1, high=1000),
    "MODEL.HEADS": _model("heads", "Attention heads.", low=1),
    "MODEL.FEATURE_WIDTH": _model("feature_width", "The width in which inputs meet targets; 0 for `WIDTH`."),
    "MODEL.MLP_RATIO": _model("shared.mlp_ratio", "The MLP's inner width over `WIDTH`.", low=0.1),
    "MODEL.ACTIVATION": _model("shared.activation", "The MLP's activation.", get_args(Activation)),
    "MODEL.GATED_MLP": _model("shared.gated_mlp", "A gated MLP: GeGLU with `gelu`, SwiGLU with `silu`."),
    "MODEL.SUB_NORM": _model("shared.sub_norm", "A norm over the MLP's inner width (sub-LN), with its initial gain."),
    "MODEL.LAYER_SCALE": _model("shared.layer_scale", "The initial layer scale; 0 for none."),
    "MODEL.FINAL_NORM": _model("shared.final_norm", "Whether a norm follows the last block."),
    "MODEL.PROJECTION": _model("shared.projection", "Whether a linear map follows the final norm."),
    "MODEL.LEAD": _model("lead", "What opens a sequence. The original's models use `marker`.", ("learned", "marker", "token")),
    "MODEL.SHARE_EMBED_NORM": _model("share_embed_norm", "One norm for patch and word embeddings."),
    "MODEL.CAPTIONS": _model("captions", "Predict a word at the word before it, or at a probe token.", ("next_token", "probe")),
    "MODEL.VOCABULARY": _model("vocabulary", "Score words by their embeddings, or by encoding each.", ("tied", "encoded")),
    "MODEL.TEMPERATURE": _model("initial_temperature", "Where learned temperatures start.", low=1e-4),
    "MODEL.DROPOUT": _model("dropout", "Dropout on the output of each sub-layer.", high=0.99),
    "MODEL.DROPOUT_IN_MLP": _model("shared.activation_dropout", "Dropout after the MLP's activation.", high=0.99),
    "MODEL.DROP_PATH": _model("drop_path", "Stochastic depth at the last block, ramped up from 0.", high=0.99),
    "MODEL.CONSTANT_DROP_PATH": _model("constant_drop_path", "Give every block the full rate."),
    "MODEL.IMAGE.SIZE": _model("image.size", "The side in pixels. Stored positions are interpolated to it.", low=1, high=4096),
    "MODEL.IMAGE.PATCH": _model("image.patch", "The side of a patch.", low=1),
    "MODEL.IMAGE.MAX_FRAMES": _model("image.max_frames", "Frame positions. Raised to what the tasks need.", low=1, high=1024),
    "MODEL.IMAGE.POSITION_SCALE": _model("image.position_scale", "Stretches the sine table that positions start from."),
    "MODEL.IMAGE.NORMALIZE_MEMORY": _model("image.normalize_memory", "Text reads a tower's keys and values normalised."),
    **_modality("image", ("lead", "mean", "lead_mean", "attention")),
    "MODEL.TEXT.MAX_LENGTH": _model("text.max_length", "Token positions.", low=2, high=65536),
    "MODEL.TEXT.LEAD_ID": _model("text.lead_id", "The token that opens a sequence when `LEAD` is `token`."),
    "MODEL.TEXT.TARGET_FIRST_LAYER": _model("text.target_first_layer", "Where target texts enter, if later. At `DEPTH` they skip every block."),
    **_modality("text", ("lead", "mean", "last")),

    "MOE.ROUTER": _model("experts.router", "What picks the experts.", ("none", "attribute", "modality", "task", "token", "context")),
    "MOE.NUM_EXPERTS": _model("experts.num_experts", "Experts per projection, or per MLP.", low=1, high=1024),
    "MOE.TOP_K": _model("experts.top_k", "Experts chosen for each route or token.", low=1),
    "MOE.BASE": Key(bool, None, "Merged experts are differences from a weight that all routes share. `false` gives the paper's whole experts and gate. By default `true`, unless the starting model or the resumed run has those, or `GATE_ACTIVATION` is set.", field="experts.base"),
    "MOE.RANK": _model("experts.rank", "Above 0, an expert is an update of this rank to a base weight, and all that a starting model came with is frozen.", high=4096),
    "MOE.TOWERS": Key(str, [], "The towers that get low-rank experts. By default both; with a connector, the text tower.", ("image", "text")),
    "MOE.SEGMENTS": Key(str, None, "In a chat model, `text` leaves the pictures' tokens to the base weights, so they need no backward pass. `all` gives them the task's experts too. By default `text` for new fields, what a continued task had, or else `all`.", ("text", "all")),
    "MOE.LAYERS": Key(int, "every_other", "The layers with experts, counted from 0. Low-rank experts in a starting model default to `all`.", ("all", "every_other", "every_fourth", "last_quarter"), many=True, field="experts.layers"),
    "MOE.ATTENTION": _model("experts.attention", "Merged experts in the QKV and attention output projections."),
    "MOE.MLP": _model("experts.mlp", "Experts in both MLP projections."),
    "MOE.SHARE_MLP_DECISION": _model("experts.share_mlp_decision", "Both MLP projections follow one gate."),
    "MOE.GATE_ACTIVATION": _model("experts.gate_activation", "A GELU inside the paper's gate, for whole experts."),
    "MOE.NOISE": Key(float, None, "Training noise on the scores of segment gates; its deviation is this over `NUM_EXPERTS`. By default 0, and 1 for whole experts.", field="experts.noise"),
    "MOE.BALANCE_LOSS": Key(float, None, "The weight of the loss that spreads a batch's routes or tokens over the experts. By default 0.01 for `token` and `context`, and else 0."),
    "MOE.TOKEN.Z_LOSS": Key(float, 0.0, "The weight of the loss that keeps a token router's logits small."),
    "MOE.TOKEN.MLP_RATIO": _model("experts.token.mlp_ratio", "A token expert's inner width over `WIDTH`; 0 for `MODEL.MLP_RATIO`."),
    "MOE.TOKEN.SHARED_EXPERTS": _model("experts.token.shared_experts", "Add an MLP this many experts wide for every token."),
    "MOE.TOKEN.SHARED_GATE": _model("experts.token.shared_gate", "Scale its output by a learned sigmoid."),
    "MOE.TOKEN.NOISE": _model("experts.token.noise", "The scale of Gumbel noise on the choice of experts, in training."),
    "MOE.TOKEN.RANDOM_ROUTING": _model("experts.token.random_routing", "In training, drop weak second choices at random."),
    "MOE.TOKEN.CAPACITY": _model("experts.token.capacity", "In training: no limit, a limit per rank, one for the expert group, or no limit and padded shapes.", ("dropless", "factor", "global", "padded")),
    "MOE.TOKEN.CAPACITY_FACTOR": _model("experts.token.capacity_factor", "For `factor` and `global`: the limit over an even load.", low=1e-3),
    "MOE.TOKEN.MIN_CAPACITY": _model("experts.token.min_capacity", "The lowest that limit can be."),
    "MOE.TOKEN.PRIORITY": _model("experts.token.priority", "The tokens that a full expert keeps. `auto` is `random` for top-1, and else `order`.", get_args(Priority)),
    "MOE.TOKEN.PADDING_PERIOD": _model("experts.token.padding_period", "For `padded`: steps between changes of the size.", low=1),
    "MOE.TOKEN.PADDING_HISTORY": _model("experts.token.padding_history", "The last steps whose needs set it.", low=1),

    "PROMPT.INPUT_LENGTH": _model("prompts.input_length", "Deep prompts per layer for inputs."),
    "PROMPT.TARGET_LENGTH": _model("prompts.target_length", "Deep prompts per layer for targets."),
    "PROMPT.SHARED": _model("prompts.shared", "Targets use the inputs' deep prompts."),
    "PROMPT.TARGET_TOKENS": _model("prompts.target_tokens", "Learned vectors after the lead of every target."),
    "PROMPT.LABEL": _model("prompts.label", "A learned vector for each class of the classification task."),
    "PROMPT.FC": _model("prompts.fc", "A linear classifier added to that task's similarities."),
    "PROMPT.CLASSES": _model("prompts.classes", "The classes that `LABEL` and `FC` cover; 0 counts the task's."),
    "PROMPT.MARKER": _model("prompts.marker", "A learned vector added to the marker token."),

    "TOKENIZER.NAME": Key(str, None, "A Hugging Face name, a folder, or `original`. By default the starting model's, or else a BPE trained on the training text."),
    "TOKENIZER.BPE": Key(str, None, "CLIP's merges file, for `original`. By default it comes from the hub."),
    "TOKENIZER.VOCAB_SIZE": Key(int, 4096, "The most tokens that a trained BPE has.", low=259, high=2**20),
    "TOKENIZER.LOWERCASE": Key(bool, True, "Whether a trained BPE lower-cases."),

    "SOLVER.OPTIMIZER": Key(str, "adamw", "The optimizer.", ("adamw", "lamb")),
    "SOLVER.MAX_ITER": Key(int, 1000, "The length of the run, in steps. Giving it cancels an `EPOCHS` of a base config."),
    "SOLVER.EPOCHS": Key(float, 0.0, "The length of the run in passes over the data, in place of `MAX_ITER`; 0 to use that. `auto` is 5, but a pretrained model's classifier with under 1,000 pictures is only fitted.", ("auto",), high=10**6),
    "SOLVER.PATIENCE": Key(int, 0, "Stop after this many validations without a gain; 0 for never."),
    "SOLVER.BEST_BY": Key(str, "score", "What picks the best model in validation: the tasks' main metrics, or their loss, which is steadier on few records. `last` is the latest, unless the starting model leads it by a whole record.", ("score", "loss", "last")),
    "SOLVER.BASE_LR": Key(float, 1e-3, "The peak learning rate. `auto` is 3e-3 for batches of 256 or more, and in proportion for smaller ones.", ("auto",)),
    "SOLVER.MIN_LR": Key(float, 0.0, "Where the cosine ends."),
    "SOLVER.WARMUP_ITERS": Key(int, None, "Steps of linear warm-up. By default 100; with `EPOCHS` or `PATIENCE`, a tenth of the run if that is less."),
    "SOLVER.LAYER_DECAY": Key(float, 1.0, "Each layer's rate is this times that of the layer above.", high=1),
    "SOLVER.LR_FACTORS": Key(float, {}, "Factors on the rate of parameters, named as in `MODEL.FREEZE`. A pretrained tower that has none, and would train at a rate above 1e-4, gets one that makes it 1e-5."),
    "SOLVER.WEIGHT_DECAY": Key(float, 0.05, "On weight matrices; not on norms, biases, tables or prompts."),
    "SOLVER.BETAS": Key(float, [0.9, 0.95], "The decay of the two moments.", high=0.999999),
    "SOLVER.EPS": Key(float, 1e-6, "Added to the root of the second moment."),
    "SOLVER.CLIP_NORM": Key(float, 1.0, "The largest global gradient norm; 0 for no clipping."),
    "SOLVER.ACCUMULATE": Key(int, 1, "Microbatches that each batch is split into. It saves memory and changes no gradient.", low=1, high=4096),
    "SOLVER.NEGATIVES": Key(str, None, "What retrieval's negatives and a token router's balance are taken over. By default the `batch`, over all ranks; in a pipeline, the `microbatch`.", ("batch", "microbatch")),
    "SOLVER.TASKS_PER_STEP": Key(int, 1, "Tasks drawn for each step, by `WEIGHT`; 0 for all."),
    "SOLVER.NORMALIZE_TASK_GRADIENTS": Key(bool, False, "Scale each task's gradient to the norm `LOSS_WEIGHT`."),
    "SOLVER.PRECISION": Key(str, "fp32", "Autocast. `auto` is `bf16` where the device computes it natively.", ("fp32", "bf16", "fp16", "auto")),
    "SOLVER.TF32": Key(bool, True, "Let a CUDA GPU round the inputs of fp32 matrix products to TF32 in training steps."),
    "SOLVER.FORCE_EXPERT_ADDING_FP16": _model("experts.merge_in_half", "Merge expert weights in half precision."),
    "SOLVER.EMA_DECAY": Key(float, 0.0, "Evaluate and save a moving average of the weights; 0 for none.", high=1),
    "SOLVER.LOG_PERIOD": Key(int, 20, "Steps between lines of `metrics.jsonl`.", low=1),
    "SOLVER.CHECKPOINT_PERIOD": Key(int, 500, "Steps between checkpoints; 0 for the last step alone."),
    "SOLVER.CHECKPOINT_IN_BACKGROUND": Key(bool, False, "Write checkpoints from a copy in host memory while training goes on."),
    "SOLVER.EVAL_PERIOD": Key(int, None, "Steps between validations, which make `model/` the best one; 0 for none. By default none; with `EPOCHS` or `PATIENCE`, about an epoch."),

    "PARALLEL.EXPERT": Key(int, 1, "Ranks that hold all experts between them.", low=1),
    "PARALLEL.SHARD": Key(int, 1, "Ranks that FSDP2 splits weights, gradients and optimizer state over.", low=1),
    "PARALLEL.TENSOR": Key(int, [1, 1], "The `[x, y]` grid that splits each MLP and the attention heads.", low=1),
    "PARALLEL.OVERLAP": Key(bool, False, "That grid multiplies while it communicates."),
    "PARALLEL.OVERLAP_GRADIENTS": Key(bool, True, "Where every rank holds the whole model, sum the gradients during the backward pass. It takes a second copy of them."),
    "PARALLEL.PIPELINE": Key(int, 1, "Ranks that split the layers.", low=1),
    "PARALLEL.VIRTUAL_STAGES": Key(int, 1, "Stages per pipeline rank. Above 1 they are interleaved.", low=1),
    "PARALLEL.STAGE_LAYERS": Key(int, [], "The layers in each stage. By default as equal as can be.", low=1),
    "PARALLEL.TIMEOUT": Key(int, 600, "Seconds that a rank waits for another before it stops.", low=1, high=10**7),
    "RECOMPUTE.BLOCKS": Key(int, 0, "Layers per stage that run again in the backward pass, to save memory; -1 for all.", low=-1),
    "RECOMPUTE.ACTIVATIONS": Key(int, 0, "Further layers that recompute only their MLP's activation; -1 for all.", low=-1),
    "RECOMPUTE.PER_RANK": Key(bool, False, "The virtual stages of a rank share those budgets."),

    "DATALOADER.NUM_WORKERS": Key(int, None, "Loader processes. By default none on a CPU, and up to 8 with a GPU.", high=256),
    "DATALOADER.MAX_BAD_FILES": Key(int, 100, "Training stops when more files than this were unreadable."),
    "DATALOADER.CACHE_IMAGES": Key(bool, True, "Keep on disk what frozen layers make of each image and target text."),
    "EVAL.BEFORE": Key(bool, False, "Score the starting model first, into `before/`, and end by comparing the two."),
    "EVAL.SPLIT": Key(str, "test", "What the final scores are taken on. A task with no test split uses `val`.", ("test", "val")),
}

TASK_KEYS: dict[str, Key] = {
    "TYPE": Key(str, None, "`caption`, `retrieval`, `classification`, `vqa`, `fields`, `masked_words`, `text_classification`, or a plug-in's."),
    "WEIGHT": Key(float, 1.0, "How often it is drawn. At 0 it is only scored, before and after training."),
    "BATCH_SIZE": Key(int, 32, "Samples per step, over all ranks. `auto` is a tenth of the samples, from 8 to 32, or to 256 if the image tower has no experts.", ("auto",), low=1, high=2**20),
    "EVAL_BATCH_SIZE": Key(int, 32, "Samples at a time in evaluation.", low=1, high=2**20),
    "LOSS_WEIGHT": Key(float, 1.0, "A factor on its loss."),
    "LABEL_SMOOTHING": Key(float, 0.0, "Uniform label smoothing.", high=1),

    "DATA": Key(str, None, "An annotation file, a folder of class folders, or WebDataset shards, under `DATA_ROOT`."),
    "MEDIA": Key(str, None, "The folder of the files that it names. By default they are looked for beside it."),
    "TRAIN_SPLIT": Key(str, None, "A split name or list file. By default the records marked `train` or, if there are none, the unmarked ones."),
    "TRAIN_FRACTION": Key(float, 1.0, "The share of the training records to use.", low=1e-9, high=1),
    "VAL_DATA": Key(str, None, "By default `DATA`."),
    "VAL_MEDIA": Key(str, None, "By default `MEDIA`."),
    "VAL_SPLIT": Key(str, None, "By default all of `VAL_DATA`, or the records of `DATA` marked `val`."),
    "VAL_FRACTION": Key(float, 0.1, "The share held out if validation is needed and there is no split; at most 1,000 files. At 0 the task goes unscored.", high=0.9),
    "VAL_LIMIT": Key(int, 0, "Periodic validation uses this many records, evenly spaced; 0 for all."),
    "TEST_DATA": Key(str, None, "By default `DATA`."),
    "TEST_MEDIA": Key(str, None, "By default `MEDIA`."),
    "TEST_SPLIT": Key(str, None, "By default all of `TEST_DATA`, or, with no `VAL_DATA`, the records of `DATA` marked `test`."),
    "COLUMNS": Key(str, {}, "For a field such as `file` or `captions`, the column that holds it."),
    "ENCODING": Key(str, None, "The encoding of its text files that are not Unicode, such as `gbk`. By default it is detected."),
    "LABEL_NAMES": Key(str, None, "A file of class names for folder names or indices.", kinds=_CLASSIFYING),
    "LABEL_SET": Key(str, None, "A target set of the original, or a text file of names, for data that numbers its classes. It fixes their order.", kinds=("classification",)),

    "LABELS": Key(str, [], "The classes or answers, in order. By default those of the data.", kinds=("classification", "vqa", "text_classification")),
    "LABEL_TEXTS": Key(str, [], "The words that stand for each of `LABELS`.", kinds=_CLASSIFYING),
    "TEMPLATE": Key(str, None, "Text around a class name (`a photo of {}`), or around sentences (`{a} it is {mask}`).", kinds=_CLASSIFYING),
    "PROMPT": Key(str, None, "The instruction that follows the image, or a question. By default the starting model's.", kinds=(*_GENERATING, "classification", "fields")),
    "SCHEMA": Key(str, None, "A JSON Schema file for `fields`, under `DATA_ROOT`. By default it is inferred from the data.", kinds=("fields",)),
    "BALANCE": Key(bool, False, "Draw every class equally often in training.", kinds=_CLASSIFYING),
    "MAX_ANSWERS": Key(int, 3000, "Unless it writes its answers, a `vqa` task chooses among this many of the commonest training answers.", low=1, kinds=("vqa",)),
    "MAX_LENGTH": Key(int, None, "Texts are cut to this many tokens. By default the model's positions; for the passages of `masked_words`, 32.", low=2),
    "CANDIDATES": Key(int, 1024, "Encode only the right targets and this many sampled others in a step; 0 for all.", kinds=("caption", "classification", "vqa", "masked_words")),
    "CAPTIONS_PER_IMAGE": Key(int, 5, "The most captions packed behind one image in a step.", low=1, kinds=("caption",)),
    "MASK_RATE": Key(float, 0.15, "The share of words that `masked_words` predicts.", low=1e-3, high=1, kinds=("masked_words",)),
    "ROUTE": Key(str, None, "The trained task whose experts it borrows under the `task` router."),
    "TEMPERATURE": Key(str, None, "The name of its learned temperature. By default one per type."),
    "EXTRA_METRICS": Key(str, [], "`METEOR` or `SPICE`, which need Java and the `coco` extra.", kinds=("caption",)),
    "RESOLUTION": Key(int, None, "The longest side of a picture, in pixels, before a chat model cuts it into tiles. The tile's side is one view. By default questions and fields follow the data, and other tasks take one view.", low=1, kinds=(*_GENERATING, "classification", "fields")),
    "DTYPE": Key(str, None, "With `int8`, a CPU runs the frozen layers and all predictions of this task in that, and the model stores the choice. By default `float32`, or what a continued task had.", ("float32", "int8")),
    "CROP": Key(float, None, "The share of the short side that evaluation keeps. By default the starting model's, or 1.", low=0.1, high=1, kinds=_VISUAL),

    "DECODE.BEAMS": Key(int, 3, "Beams; 1 is greedy.", low=1, high=1024, kinds=_GENERATING),
    "DECODE.LENGTH_PENALTY": Key(float, 1.0, "A caption's score is divided by its length to this power.", low=-10, high=10, kinds=_GENERATING),
    "DECODE.MAX_TOKENS": Key(int, None, "The longest reply. By default as long as those of training, and at least 24; for a chat model twice as long, and at least 256.", low=1, kinds=(*_GENERATING, "fields")),
    "DECODE.NO_REPEAT_NGRAM": Key(int, 0, "No run of this many tokens is written twice; 0 for no such rule.", kinds=_GENERATING),
    "DECODE.REPETITION_PENALTY": Key(float, 1.0, "Above 1, tokens that were already written become less likely.", low=0.01, high=100, kinds=_GENERATING),

    "VIDEO.FRAMES": Key(int, None, "Frames per clip. By default 4 if the data are videos.", low=1, high=1024, kinds=_VISUAL),
    "VIDEO.STRIDE": Key(int, 0, "The step between frames at 30 a second; 0 spreads them over the video.", kinds=_VISUAL),
    "VIDEO.VIEWS": Key(int, 1, "Clips averaged in evaluation.", low=1, high=64, kinds=_VISUAL),
    "VIDEO.INTERLEAVE": Key(int, 1, "Sample this many times as densely, for as many more views.", low=1, high=64, kinds=_VISUAL),
    "VIDEO.CONSECUTIVE": Key(bool, False, "Those views are stretches one after another, not interleaved.", kinds=_VISUAL),
    "VIDEO.CROPS": Key(int, 1, "1, or 3 crops along the long side.", low=1, high=3, kinds=_VISUAL),
    "VIDEO.RANDOM_OFFSET": Key(bool, False, "In training, shift the frame positions at random.", kinds=_VISUAL),

    "AUGMENT.MIN_SCALE": Key(float, 1.0, "Below 1, a random crop of at least this share of the area.", low=0.01, high=1, kinds=_VISUAL),
    "AUGMENT.FLIP": Key(float, 0.0, "The chance of a horizontal flip.", high=1, kinds=_VISUAL),
    "AUGMENT.COLOR_JITTER": Key(float, 0.0, "Its strength.", high=1, kinds=_VISUAL),
    "AUGMENT.AUTO_AUGMENT": Key(str, None, "A timm policy, such as `rand-m9-mstd0.5-inc1`.", kinds=_VISUAL),
    "AUGMENT.ERASE": Key(float, 0.0, "The chance of random erasing.", high=1, kinds=_VISUAL),
    "AUGMENT.MIXUP": Key(float, 0.0, "Mixup's alpha, for classification.", kinds=("classification",)),
    "AUGMENT.CUTMIX": Key(float, 0.0, "CutMix's alpha, for classification.", kinds=("classification",)),
    "AUGMENT.MIX_PROBABILITY": Key(float, 1.0, "The chance that a pair is mixed.", high=1, kinds=("classification",)),
    "AUGMENT.MIX_SWITCH": Key(float, 0.5, "The chance of CutMix where both are on.", high=1, kinds=("classification",)),
}
# fmt: on


def with_model_keys(model: ModelConfig, values: Mapping[str, Any]) -> ModelConfig:
    """With the fields that these keys set, unless they are null. `MOE.LAYERS` is left to `expert_layers`."""
    for name, key in KEYS.items():
        if key.field and values.get(name) is not None and name != "MOE.LAYERS":
            model = _with(model, key.field.split("."), values[name])
    return model


def _with(value: Any, path: Sequence[str], new: Any) -> Any:
    return replace(value, **{path[0]: _with(getattr(value, path[0]), path[1:], new)}) if path else new


def expert_layers(layers: str | Iterable[int], depth: int) -> tuple[int, ...]:
    """Those that a value of `MOE.LAYERS` names."""
    if layers == "last_quarter":
        return tuple(range(depth * 3 // 4, depth))
    return tuple(range(0, depth, _EVERY[layers]) if isinstance(layers, str) else layers)
