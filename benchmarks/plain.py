"""Fed-Duet as one would first write it, on the weights of a `DuetModel`.

It has five habits of the authors' code, and no other handicap:

1. every text is padded to 77 tokens;
2. the frozen image tower runs in every step;
3. the class texts are encoded again for every test batch;
4. each block loops over its experts, and asks the device which sequences chose each;
5. images are resized one at a time, in the training process.

The blocks are open_clip's, in float32. Dispatched prompts are encoded once a round, as in ours.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transform import PreprocessCfg, image_transform_v2
from torch import Tensor

from fedduet.backbone.clip import Backbone, Names, tokenizer
from fedduet.data.store import Store
from fedduet.methods.fedduet.adapters import Adapters, Routing
from fedduet.methods.fedduet.client import DuetClient
from fedduet.methods.fedduet.model import Encoded


def pixels(backbone: Backbone, store: Store, rows: Iterable[int]) -> Tensor:
    transform = image_transform_v2(PreprocessCfg(**backbone.preprocess), is_train=False)
    return torch.stack([transform(store.image(row)) for row in rows]).to(backbone.device)


class PlainDuet:
    def __init__(self, client: DuetClient[Any]) -> None:
        self.client, self.model, self.clip = client, client.model, client.backbone.model

    def image(self, batch: Tensor) -> Encoded:
        visual, first = self.clip.visual, torch.zeros(len(batch), device=batch.device).long()
        x, routings = self._tower("image", visual.transformer, visual._embeds(batch), first, None)
        return Encoded(F.normalize(visual.ln_post(x) @ visual.proj, dim=-1), routings)

    def text(self, names: Names, context: Tensor | None = None) -> Encoded:
        clip, semantic = self.clip, self.model.semantic
        assert semantic is not None
        context = semantic.context if context is None else context
        before = 1 + len(context)
        ids = F.pad(names.ids, (before, clip.context_length - before - names.ids.shape[1]))
        ids[:, 0] = tokenizer().sot_token_id
        words = clip.token_embedding(ids)
        x = torch.cat([words[:, :1], context.expand(len(ids), -1, -1), words[:, before:]], dim=1)
        x, ends = x + clip.positional_embedding, names.ends + before
        x, routings = self._tower("text", clip.transformer, x, ends, clip.attn_mask)
        return Encoded(F.normalize(clip.ln_final(x) @ clip.text_projection, dim=-1), routings)

    @torch.no_grad()
    def dispatched(self, names: Names, prompts: Tensor) -> Tensor:
        return torch.stack([self.text(names, prompt).features for prompt in prompts])

    def loss(
        self, batch: Tensor, labels: Tensor, names: Names, dispatched: Tensor, parametric: bool
    ) -> Tensor:
        image, text = self.image(batch), self.text(names)
        loss = F.cross_entropy(self.model.logits(image.features, text.features, dispatched), labels)
        if parametric:
            loss = loss + sum(self.client.routing_losses(image, text, labels, None)[0].values())
        return loss

    def stage(self, parametric: bool) -> torch.optim.Optimizer:
        """Unfreeze one pathway, and return its optimiser."""
        model = self.model.eval().requires_grad_(False)
        trained: Any = model.towers.train() if parametric else model.semantic
        return torch.optim.Adam(trained.requires_grad_(True).parameters(), self.client.settings.lr)

    @torch.no_grad()
    def predict(self, batch: Tensor, names: Names, dispatched: Tensor) -> Tensor:
        return self.model.logits(self.image(batch).features, self.text(names).features, dispatched)

    def _tower(
        self, name: str, tower: Any, x: Tensor, ends: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, list[Routing]]:
        experts: Any = self.model.towers[name]
        rows, routings = torch.arange(len(x), device=x.device), []
        for i, block in enumerate(tower.resblocks):
            h = x + block.attention(block.ln_1(x), attn_mask=mask)
            gates, routing = experts.router[i](h[rows, ends])
            routings.append(routing)
            added = _adapt(experts.shared[i], h, *_weights(experts.shared[i])[0])
            for expert, weights in enumerate(_weights(experts.local[i])):
                routed = routing.chosen[:, expert].nonzero()[:, 0]
                if len(routed):
                    output = _adapt(experts.local[i], h[routed], *weights)
                    added.index_add_(0, routed, gates[routed, expert, None, None] * output)
            x = h + block.mlp(block.ln_2(h)) + experts.scale * added
        return x[rows, ends], routings


def _weights(adapters: Adapters) -> list[Sequence[Tensor]]:
    down, count = adapters.down, adapters.count
    parts = down.weight.chunk(count), down.bias.chunk(count), adapters.up.chunk(count, dim=1)
    return list(zip(*parts, adapters.up_bias, strict=True))


def _adapt(adapters: Adapters, h: Tensor, *weights: Tensor) -> Tensor:
    hidden = F.dropout(F.linear(h, *weights[:2]).relu(), adapters.dropout, adapters.training)
    return F.linear(hidden, *weights[2:])
