"""Fitting stored weights to a model that is being fine-tuned with other settings."""

import logging
import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.checkpoint.upcycle import upcycle
from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import ModelConfig
from uniperceiver.model.embedder import resize_positions
from uniperceiver.model.network import classifier_weight, describe_mismatches, mismatches

SPATIAL, TEMPORAL = "encoder.embeddings.image.spatial", "encoder.embeddings.image.temporal"

logger = logging.getLogger(__name__)


def adapt_weights(
    weights: Mapping[str, Tensor], stored: ModelConfig, wanted: ModelConfig, source: str, *, partial: bool, seed: int
) -> dict[str, Tensor]:
    """The weights of a `stored` model for a `wanted` one.

    Position tables are resized, and a dense model gets experts that keep its outputs. New prompts, temperatures and
    low-rank experts are left to be initialised. Any other misfit is an error or, with `partial`, is initialised too.
    """
    model = UniPerceiver.outline(wanted)
    expected, adds_stage = model.state_dict(), wanted.experts.stages != stored.experts.stages
    fitted = dict(weights)
    if stored.image.patch == wanted.image.patch and stored.width == wanted.width:
        if len(fitted[SPATIAL]) != len(expected[SPATIAL]):
            fitted[SPATIAL] = resize_positions(fitted[SPATIAL], wanted.image.size // wanted.image.patch)
            logger.info("Interpolated the image positions from %d px to %d px.", stored.image.size, wanted.image.size)
        if (frames := len(expected[TEMPORAL])) != len(fitted[TEMPORAL]) and adds_stage:
            fitted[TEMPORAL] = F.pad(fitted[TEMPORAL], (0, 0, 0, frames - len(fitted[TEMPORAL])))
        elif frames != len(fitted[TEMPORAL]):
            logger.info("Interpolated the frame positions from %d to %d.", len(fitted[TEMPORAL]), frames)
            columns = fitted[TEMPORAL].float().T[None]
            fitted[TEMPORAL] = F.interpolate(columns, frames, mode="linear", align_corners=True)[0].T
    if stored.experts.router == "none" and wanted.experts.router != "none" and not adds_stage:
        fitted = upcycle(fitted, wanted, seed)
        logger.info("Turned the dense projections into experts that give the same outputs.")
    if stored.prompted_labels() and stored.prompted_labels() != wanted.prompted_labels():
        fitted = {name: value for name, value in fitted.items() if not re.search("(label|fc|similarity)_prompt", name)}
        logger.warning("The label and FC prompts of %s belong to other classes, so they start anew.", source)
    for card in (card for card in stored.tasks if card.fitted):  # Each class keeps its row, and a new one has zeros.
        rows = dict(zip(card.labels, fitted.pop(name := classifier_weight(card.name)), strict=True))
        if name in expected:
            labels = next(each.labels for each in wanted.tasks if each.name == card.name)
            fitted[name] = torch.stack([rows.get(label, torch.zeros(stored.features)) for label in labels])
    new = {name for name, role in model.roles.items() if "prompt" in name or role.place == "scoring"}
    if adds_stage:
        new |= {name for name, role in model.roles.items() if role.place == "gates" or role.expert is not None}
    problems = {name: why for name, why in mismatches(expected, fitted).items() if name in fitted or name not in new}
    if stored.heads != wanted.heads:  # No shape shows it.
        problems["MODEL.HEADS"] = f"is {wanted.heads}, but the weights were trained with {stored.heads}"
    if problems and not partial:
        raise InputError(
            f"{source} does not fit the model of this config: {describe_mismatches(problems)}. "
            "Change the config, or set MODEL.PARTIAL_WEIGHTS true to initialise those anew."
        )
    if problems:
        logger.warning("Not taken from %s: %s.", source, describe_mismatches(problems))
    return {name: value for name, value in fitted.items() if name not in problems}
