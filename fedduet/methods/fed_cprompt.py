"""Fed-CPrompt (Bagwe et al., "Fed-CPrompt: Contrastive Prompt for TimedRun-Free Federated
Continual Learning", 2023): each task trains its own components of key and value prefixes in the
first image blocks, under a loss that holds features near the global model's and away from the
previous task's. That loss lets the features move only slowly, so a linear head does most of the
learning.

Departures: CLIP's image tower replaces an ImageNet ViT, and the head starts as CLIP's text
classifier, not at random. The contrastive loss is the one in the authors' code, on features. All
clients learn the same task at the same time.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.backbone.blocks import Attached
from fedduet.core.errors import UserError
from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Method, Prediction, Predictor, Setup, Turn
from fedduet.federation.settings import About, Between, TrainSettings
from fedduet.federation.state import (
    Message,
    Replies,
    State,
    average_uploads,
    keep,
    to_device,
    under,
    within,
)
from fedduet.federation.training import Losses, fit
from fedduet.methods._components import (
    PARTS,
    affinity,
    joined,
    new_components,
    prompted_blocks,
    weighted_prompts,
)

ABOUT = About(
    "Fed-CPrompt",
    features=True,
    runs_tower=True,
    search={"lr": Between(1e-5, 3e-2), "attraction": Between(1.0, 1e3)},
)
BLOCKS = range(5)


class Settings(TrainSettings):
    lr: PositiveFloat = 1e-4
    batch_size: PositiveInt = 64
    components: PositiveInt = 100
    """Per block, shared evenly among the tasks."""
    prefix_length: PositiveInt = 4
    """A prompt holds so many keys, and as many values."""
    attraction: NonNegativeFloat = 1000
    repulsion: NonNegativeFloat = 10
    margin: NonNegativeFloat = 1


def contrastive(
    z: Tensor, downloaded: Tensor, previous: Tensor | None, settings: Settings
) -> Tensor:
    """L_c, summed over the batch. The first task has no `previous` model."""
    pull = settings.attraction * (z - downloaded).square().sum()
    if previous is None:
        return pull
    return (settings.margin + pull - settings.repulsion * (z - previous).square().sum()).relu()


class FedCPrompt(Method[Settings]):
    """The server keeps task t's components as `t/…`, and as `head` [classes, D] what the head
    has learned on top of the unit text features."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        if settings.components < setup.tasks:
            raise UserError(
                f"fed_cprompt cannot share {settings.components} components among {setup.tasks} "
                "tasks. Raise `components` under `settings`."
            )
        self.blocks = prompted_blocks(self.backbone, BLOCKS)

    def start(self) -> State:
        count, tokens = (
            self.settings.components // self.setup.tasks,
            2 * self.settings.prefix_length,
        )
        sets: list[Message] = []
        for _ in range(self.setup.tasks):
            sets.append(
                new_components(len(self.blocks), count, tokens, self.backbone.image_width, sets)
            )
        server = {
            f"{t}/{part}": components[part] for t, components in enumerate(sets) for part in PARTS
        }
        return server | {"head": torch.zeros(len(self.setup.classes), self.backbone.embed_dim)}

    def send(self, server: State, turn: Turn) -> Message:
        opened = (f"{t}/{part}" for t in range(turn.task.index + 1) for part in PARTS)
        return {name: server[name] for name in (*opened, "head")}

    def sets(self, message: Message) -> list[State]:
        tasks = range(len(message) // len(PARTS))
        return [to_device(within(str(t), message), self.device) for t in tasks]

    def class_token(self, batch: Batch, components: Message) -> Tensor:
        """z [B, W]."""
        mask = components["mask"].softmax(dim=-1)
        weights = affinity(batch.frozen("class_token"), components["key"], mask)
        keys, values = weighted_prompts(weights, components["prompt"]).chunk(2, dim=2)
        prefixes = {block: (keys[i], values[i]) for i, block in enumerate(self.blocks)}
        tokens = self.backbone.image_tokens(batch.pixels)
        return self.backbone.class_token(tokens, Attached(prefixes=prefixes))

    def head(self, message: Message, classes: Classes) -> tuple[Tensor, Tensor]:
        """The unit text features [K, D], and what has been learned on top of them."""
        text = F.normalize(self.template(classes), dim=-1)
        if "head" not in message:  # a model that the first release saved
            return text, torch.zeros_like(text)
        return text, message["head"][list(classes)].to(self.device)

    def classify(self, z: Tensor, weights: Tensor) -> Prediction:
        image = F.normalize(self.backbone.project(z), dim=-1)
        return Prediction(self.backbone.scale * image @ weights.T, image, weights)

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        *frozen, current = self.sets(message)
        downloaded, (text, learned) = (
            joined([*frozen, current]),
            self.head(message, turn.task.classes),
        )
        trained = {part: nn.Parameter(value.clone()) for part, value in current.items()}
        head = nn.Parameter(learned)

        def losses(batch: Batch) -> Losses:
            with torch.no_grad():
                anchor = self.class_token(batch, downloaded)
            z = self.class_token(batch, joined([*frozen, trained]))
            before = previous(batch) if previous else None
            return {
                "cross_entropy": F.cross_entropy(
                    self.classify(z, text + head).logits, batch.labels
                ),
                "contrastive": contrastive(z, anchor, before, self.settings),
            }

        # The pull multiplies z − anchor by 1000, and in 16 bits that difference is all rounding.
        with self.backbone.float32():
            previous = None
            if frozen:
                previous = shard.memo("previous", lambda b: self.class_token(b, joined(frozen)))
            fit([*trained.values(), head], losses, shard, turn, self.settings)
        upload = {part: keep(value) for part, value in trained.items()} | {"head": keep(head)}
        return {**under(str(turn.task.index), upload), "count": shard.count}

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        mean = average_uploads(replies, str(turn.task.index), by_count=True)
        rows = mean.pop(f"{turn.task.index}/head")
        server.update(
            mean, head=server["head"].index_copy(0, torch.tensor(turn.task.classes), rows)
        )

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        components, weights = joined(self.sets(message)), torch.add(*self.head(message, classes))
        return lambda batch: self.classify(self.class_token(batch, components), weights)


METHOD = FedCPrompt
