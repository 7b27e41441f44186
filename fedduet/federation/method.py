"""What the loop asks of a method. docs/adding-a-method.md walks through an example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedduet.backbone.blocks import NOTHING, Attached
from fedduet.backbone.clip import PHOTO, Backbone, Names
from fedduet.core.errors import UserError
from fedduet.data.stream import Classes, Stream, Task
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.settings import MethodSettings
from fedduet.federation.state import Message, Replies, State

S = TypeVar("S", bound=MethodSettings)


@dataclass(frozen=True)
class Setup:
    """What the server and all clients know before the run."""

    backbone: Backbone
    classes: Sequence[str]
    clients: int
    tasks: int
    anchors: Tensor | None = None
    stream: Stream = "class"
    templates: Sequence[str] = ()
    """The `template` key: texts with {} for the class name."""
    underscores: bool = False
    """In those texts, the words of a class name are joined by underscores."""


@dataclass(frozen=True)
class Turn:
    """One call of a method. `rng` and the global generators are seeded for this call alone."""

    task: Task
    round: int
    """From 0. Before a task's rounds it is -1, and after them the number of rounds."""
    client: int
    """The client that works or is sent to; -1 while the server merges."""
    rng: np.random.Generator
    notes: dict[str, float] = field(default_factory=dict)
    """Figures for the run record, such as losses. They are not traffic."""


class Prediction(NamedTuple):
    """Logits [B, K], with the image features [B, D] and text features [K, D] behind them."""

    logits: Tensor
    image: Tensor
    text: Tensor
    routing: Tensor | None = None
    """Which experts each image was given, 0 or 1 in [B, blocks, experts], if there are any."""


Predictor = Callable[[Batch], Prediction]


@dataclass(frozen=True)
class Exchange:
    """The server sends, each client with images works and replies, and the server merges."""

    name: str
    work: Callable[[State, Message, Examples, Turn], Message]
    send: Callable[[State, Turn], Message] = lambda server, turn: {}
    merge: Callable[[State, Replies, Turn], None] = lambda server, replies, turn: None


class Method(Generic[S]):
    """The rules of an algorithm, and one working copy of its trainable modules.

    Whatever must outlast a call goes in the server's state or the client's, both plain
    dictionaries. Server hooks see no client state and no images; client hooks see no server state.
    """

    resizes = ""
    """A regular expression for the server's entries whose shape uploads are meant to change."""

    def __init__(self, settings: S, setup: Setup) -> None:
        self.settings, self.setup = settings, setup
        self.backbone, self.device = setup.backbone, setup.backbone.device
        self._names: dict[Classes, Names] = {}
        self._texts: dict[Classes, list[Names]] = {}

    @property
    def rounds(self) -> int:
        """Per task. A method without that setting fixes their number here."""
        self.check_rounds(type(self.settings))
        return self.settings.loop_schedule().rounds or 0

    @classmethod
    def check_rounds(cls, settings: type[MethodSettings]) -> None:
        stated = "rounds" in settings.model_fields or cls.rounds is not Method.rounds
        if (cls.train is not Method.train or cls.phases is not Method.phases) and not stated:
            raise UserError(
                f"{cls.__name__} defines `train`, but no number of rounds. Give the class "
                "`rounds = 1`, or its Settings a field `rounds`, as TrainSettings has."
            )

    @classmethod
    def has_exchanges(cls) -> bool:
        """Whether clients do any work before they predict."""
        hooks = ("train", "phases", "opening", "closing")
        return any(getattr(cls, hook) is not getattr(Method, hook) for hook in hooks)

    def start(self) -> State:
        """Server: its first state. A client's first state is empty."""
        return {}

    def opening(self) -> list[Exchange]:
        """Exchanges before each task's first round."""
        return []

    def phases(self) -> list[Exchange]:
        """The exchanges of each round, in order and with distinct names. The same clients take
        part in all of them."""
        return [Exchange("round", self.train, self.send, self.merge)]

    def send(self, server: State, turn: Turn) -> Message:
        """Server: what `turn.client` needs for a round. What it already holds does not travel."""
        return server

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        """Client: one round of local work. Returns the upload."""
        raise NotImplementedError

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        """Server: take in a round's uploads, of which there is at least one."""
        raise NotImplementedError

    def closing(self) -> list[Exchange]:
        """Exchanges after each task's last round."""
        return []

    def deploy(self, server: State, turn: Turn) -> Message:
        """Server: what `turn.client` needs in order to predict after a task."""
        return self.send(server, turn)

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        """Client: its classifier over `classes`. Runs without gradients, and changes no state."""
        raise NotImplementedError

    def names(self, classes: Classes) -> Names:
        if classes not in self._names:
            self._names[classes] = self.backbone.names([self.setup.classes[c] for c in classes])
        return self._names[classes]

    def template(
        self, classes: Classes, words: str = PHOTO, attached: Attached = NOTHING
    ) -> Tensor:
        """Text features [K, D] of "`words` NAME.", or their mean over the run's own templates."""
        backbone, templates = self.backbone, self.setup.templates
        if not templates:
            return backbone.text(backbone.words(words), self.names(classes), attached)
        if classes not in self._texts:
            names = [self.setup.classes[c] for c in classes]
            gap = "_" if self.setup.underscores else " "
            self._texts[classes] = [backbone.names(names, text, gap) for text in templates]
        each = [
            backbone.text(backbone.words(""), texts, attached) for texts in self._texts[classes]
        ]
        return F.normalize(torch.stack(each), dim=-1).mean(dim=0)

    def compare(self, image: Tensor, text: Tensor) -> Prediction:
        """CLIP's own prediction from these features."""
        return Prediction(self.backbone.logits(image, text), image, text)
