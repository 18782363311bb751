"""`uniperceiver convert`."""

import argparse
import logging
from pathlib import Path

from uniperceiver.cli.common import add_out_folder_argument
from uniperceiver.files import atomic_folder, vacant_folder

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="OLD.pth", help="a dense, MoE, prompt-tuned or DeepSpeed file")
    parser.add_argument("--config-file", required=True, metavar="OLD.yaml", help="the original's config for it")
    add_out_folder_argument(parser)
    parser.add_argument("--bpe", type=Path, metavar="FILE", help="CLIP's merges; by default from the Hugging Face hub")
    parser.add_argument(
        "--add-visual-type",
        action=argparse.BooleanOptionalAction,
        help="add the visual type row to every patch; by default for raw DeepSpeed files, or if ADD_TYPE_EMBED is set",
    )
    parser.add_argument("--device", help="where to encode the vocabulary; by default the GPU if there is one")
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="config overrides")


def run(options: argparse.Namespace) -> int:
    out = vacant_folder(options.out)

    from uniperceiver.inference.devices import pick_device
    from uniperceiver.run.convert import convert

    device, checkpoint = pick_device(options.device), options.checkpoint.expanduser()
    model, processor = convert(
        checkpoint, options.config_file, options.set, bpe=options.bpe, add_visual_type=options.add_visual_type
    )
    with atomic_folder(out) as temporary:
        model.to(device).vocabularies.get(model.config.cards("caption")[0].route_name)
        model.save_pretrained(temporary)
        processor.save_pretrained(temporary)
    logger.info("Saved the model in %s.", options.out)
    return 0
