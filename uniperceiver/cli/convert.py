"""Turn a checkpoint of the original Uni-Perceiver into a model folder."""

import argparse
import logging
from pathlib import Path

from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="OLD.pth", help="a dense, MoE, prompt-tuned or DeepSpeed file")
    parser.add_argument("--config-file", required=True, metavar="OLD.yaml", help="the original's config for it")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--bpe", type=Path, metavar="FILE", help="CLIP's merges; by default from the Hugging Face hub")
    parser.add_argument(
        "--add-visual-type",
        action=argparse.BooleanOptionalAction,
        help="add the visual type row to every patch; by default for raw DeepSpeed files, or if ADD_TYPE_EMBED is set",
    )
    parser.add_argument("--device", help="where to encode the vocabulary; by default the GPU if there is one")
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="overrides of the config's keys"
    )


def run(args: argparse.Namespace) -> int:
    out = args.out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{args.out} already exists and is not an empty folder. Give another --out.")

    from uniperceiver.config.published_convert import convert
    from uniperceiver.engine.devices import pick_device

    device = pick_device(args.device)
    model, processor = convert(
        args.checkpoint.expanduser(), args.config_file, args.set, bpe=args.bpe, add_visual_type=args.add_visual_type
    )
    with atomic_folder(out) as temporary:
        model.to(device).vocabularies.get(model.config.card("caption").route_name)
        model.save_pretrained(temporary)
        processor.save_pretrained(temporary)
    logger.info("Saved the model in %s.", args.out)
    return 0
