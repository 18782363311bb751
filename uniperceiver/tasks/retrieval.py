"""Matching images or clips with texts."""

import logging
import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.retrieval import recall_at_k
from uniperceiver.model import Features
from uniperceiver.seeding import derive_seed
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.base import Evaluation, Task
from uniperceiver.tasks.visuals import Visual, over_views

logger = logging.getLogger(__name__)


class Retrieval(Task):
    need = "captions"
    main_metric = "t2i_R@5"

    def routes(self) -> list[Route]:
        task = self.card.route_name
        return [Route.of(task, "image", reads=("image",)), Route.of(task, "text", reads=("image",), target=True)]

    def batch(self, records: Sequence[Record], visuals: Visual | None) -> Batch:
        """Its labels [B, 2] identify each pair's file and text, to tell which pairs also match one another."""
        texts = [random.choice(record.captions) for record in records]
        labels = [(derive_seed(record.file), derive_seed(text)) for record, text in zip(records, texts, strict=True)]
        image_route, text_route = self.routes()
        image = self.training_image(visuals, image_route)
        return Batch((image,), self.text(texts, text_route), torch.tensor(labels), paired=True)

    def loss(self, model: UniPerceiver, features: Features, batch: Batch) -> Tensor:
        """The sum of both directions."""
        logits = model.similarity(features.inputs, features.targets, self.card.temperature_name)
        matches = (batch.labels[:, None] == batch.labels[None]).any(dim=2).float()
        shares, smoothing = matches / matches.sum(dim=1, keepdim=True), self.options.label_smoothing
        to_text, to_image = (F.cross_entropy(each, shares, label_smoothing=smoothing) for each in (logits, logits.T))
        return to_text + to_image

    def embed_visuals(self, model: UniPerceiver, visuals: Sequence[Visual]) -> Tensor:
        """Unit vectors [n, F], each the mean over its views."""
        route = self.routes()[0]
        rows = over_views(visuals, lambda views, _: model.encode([Segment(views, route).to(model.device)]), self.group)
        return F.normalize(torch.stack([F.normalize(views.float(), dim=1).mean(dim=0) for views in rows]), dim=1)

    def embed_texts(self, model: UniPerceiver, texts: Sequence[str]) -> Tensor:
        """Unit vectors [n, F]."""
        room = self.tokenizer.room(self.card.max_length)
        if cut := [text for text in texts if len(self.tokenizer.encode(text)) > room]:
            logger.warning(
                "This task reads %d tokens of a text, which cuts %d of %d short. One is read as %r.",
                *(room, len(cut), len(texts), self.tokenizer.decode(self.tokenizer.encode(cut[0])[:room]).strip()),
            )
        # Batching by length wastes the least on padding.
        order, route = sorted(range(len(texts)), key=lambda index: len(texts[index])), self.routes()[1]
        chunks = self.map_batches(
            [texts[index] for index in order],
            lambda some: F.normalize(self.encode_texts(model, self.text(some, route)).float(), dim=1).cpu(),
            8 * self.options.eval_batch_size,
        )
        features = torch.empty(len(texts), chunks[0].shape[1])
        for places in reversed(torch.tensor(order).split(len(chunks[0]))):
            features[places] = chunks.pop()  # Freed as they are placed: a large set has room for one copy only.
        return features.to(model.device)

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        images = torch.cat(self.map_batches(records, lambda some: self.embed_visuals(model, self.load(some)).cpu()))
        images = images.to(model.device)
        texts = [text for record in records for text in record.captions]
        owners = torch.tensor([index for index, record in enumerate(records) for _ in record.captions])
        recalls = recall_at_k(images, self.embed_texts(model, texts), owners, texts=texts)
        return Evaluation({**recalls, "n": len(records)})
