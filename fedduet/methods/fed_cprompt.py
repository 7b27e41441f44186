"""Fed-CPrompt (Bagwe et al., "Fed-CPrompt: Contrastive Prompt for Rehearsal-Free Federated
Continual Learning", 2023): each task trains its own components of key and value prefixes in the
first image blocks, under a loss that holds features near the global model's and away from the
previous task's. That loss lets the features move only slowly, so a linear head does most of the
learning.

It follows grbagwe/Fed-CPrompt, whose contrastive loss is on features. Departures:
- CLIP's image tower replaces an ImageNet ViT, and the head starts as CLIP's text classifier.
- All clients learn the same task at the same time, as in that code's synchronous experiments.
- A task has the protocol's rounds, of one epoch without crops or flips. There it has up to 40, of
  five epochs with both, and stops early by a validation loss. The rate falls from epoch to epoch,
  so it is constant unless `epochs` is raised.
- An incomplete batch is used, as by every method here. There it is dropped.
- Clients load the average in a task's first round too, and it weights each upload by that client's
  images. There the first round is skipped, and the weights follow a shuffled order of the clients.
"""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.backbone.blocks import Attached
from fedduet.core.errors import UserError
from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Predictor, Setup, Turn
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
    cosine_by_epoch,
    joined,
    new_components,
    prompted_blocks,
    weighted_prompts,
)
from fedduet.methods._head import WithHead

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


class FedCPrompt(WithHead[Settings]):
    """The server keeps task t's components as `t/…`, and all classes' rows as `head/…`."""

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
        return server | under("head", self.unlearned_head(len(self.setup.classes)))

    def send(self, server: State, turn: Turn) -> Message:
        opened = (f"{t}/{part}" for t in range(turn.task.index + 1) for part in PARTS)
        return {name: server[name] for name in (*opened, "head/weight", "head/bias")}

    def sets(self, message: Message) -> list[State]:
        tasks = [task for task in range(self.setup.tasks) if f"{task}/key" in message]
        return [to_device(within(str(t), message), self.device) for t in tasks]

    def class_token(self, batch: Batch, components: Message) -> Tensor:
        """z [B, W]."""
        mask = components["mask"].softmax(dim=-1)
        weights = affinity(batch.frozen("class_token"), components["key"], mask)
        keys, values = weighted_prompts(weights, components["prompt"]).chunk(2, dim=2)
        prefixes = {block: (keys[i], values[i]) for i, block in enumerate(self.blocks)}
        tokens = self.backbone.image_tokens(batch.pixels)
        return self.backbone.class_token(tokens, Attached(prefixes=prefixes))

    def rows(self, message: Message, classes: Classes) -> State:
        """What the head has learned for these classes."""
        head = within("head", message)
        return to_device({name: rows[list(classes)] for name, rows in head.items()}, self.device)

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        *frozen, current = self.sets(message)
        downloaded, classes = joined([*frozen, current]), turn.task.classes
        trained = {part: nn.Parameter(value.clone()) for part, value in current.items()}
        rows = {name: nn.Parameter(value) for name, value in self.rows(message, classes).items()}
        head, settings = self.head(rows, classes), self.settings

        def losses(batch: Batch) -> Losses:
            with torch.no_grad():
                anchor = self.class_token(batch, downloaded)
            z = self.class_token(batch, joined([*frozen, trained]))
            before = previous(batch) if previous else None
            return {
                "cross_entropy": F.cross_entropy(head(z).logits, batch.labels),
                "contrastive": contrastive(z, anchor, before, self.settings),
            }

        # The pull multiplies z − anchor by 1000, and in 16 bits that difference is all rounding.
        with self.backbone.float32():
            previous = None
            if frozen:
                previous = shard.memo("previous", lambda b: self.class_token(b, joined(frozen)))
            rate = cosine_by_epoch(math.ceil(len(shard) / settings.batch_size), settings.epochs)
            fit([*trained.values(), *rows.values()], losses, shard, turn, settings, rate=rate)
        upload = under(str(turn.task.index), trained) | under("rows", rows)
        return {name: keep(value) for name, value in upload.items()} | {"count": shard.count}

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average_uploads(replies, str(turn.task.index), by_count=True))
        classes = torch.tensor(turn.task.classes)
        for name, rows in within("rows", average_uploads(replies, "rows", by_count=True)).items():
            server[f"head/{name}"] = server[f"head/{name}"].index_copy(0, classes, rows)

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        components = joined(self.sets(message))
        head = self.head(self.rows(message, classes), classes)
        return lambda batch: head(self.class_token(batch, components))


METHOD = FedCPrompt
