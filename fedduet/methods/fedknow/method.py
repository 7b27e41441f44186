"""FedKNOW's local training, and the packed generator that holds a client's teachers."""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from fedduet.backbone.clip import Names
from fedduet.data.stream import Classes, Task
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Predictor, Setup, Turn
from fedduet.federation.settings import BelowOne, TrainSettings
from fedduet.federation.state import (
    Message,
    Replies,
    State,
    average,
    keep,
    restore,
    snapshot,
    to_device,
    under,
    within,
)
from fedduet.federation.training import Losses, fit, gradients, optimiser_for
from fedduet.methods._generator import Generating, Generator, GeneratorSettings
from fedduet.methods._losses import distillation
from fedduet.methods.fedknow.projection import project

FREE = torch.iinfo(torch.int16).max
"""The owner of a weight that no task has kept."""


class Settings(GeneratorSettings):
    lr: PositiveFloat = 1e-3
    batch_size: PositiveInt = 50
    weight_decay: NonNegativeFloat = 1e-4
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.98)
    eps: PositiveFloat = 1e-6
    softmax: bool = True
    kept_weights: float = Field(0.1, gt=0, le=1)
    """ρ: the share of the body's free weights that a task keeps."""
    teacher_epochs: PositiveInt = 2
    """So many of a task's epochs tune its teacher after pruning."""
    teachers: int = Field(10, ge=1, le=12)
    """k. The projection's work doubles with each."""
    margin: NonNegativeFloat = 0.5


class FedKNOW(Generating[Settings]):
    """A client keeps a second generator `pack/…`, and as `owner` the task that has kept each weight
    of its body. A task's teacher is that generator without the weights of later tasks. During a
    task the client also keeps the download with which it began, as `start/…`."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.generator = Generator(self.backbone, settings, relu=False, softmax=settings.softmax)
        self.initial = snapshot(self.generator)

    def start(self) -> State:
        return dict(self.initial)

    def opening(self) -> list[Exchange]:
        return [Exchange("start", self.begin_task, self.send)]

    def begin_task(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        client.update(under("start", message))
        return {}

    def for_epochs(self, epochs: int) -> TrainSettings:
        return self.settings.model_copy(update={"epochs": epochs})

    def losses(self, batch: Batch, task: Task) -> Losses:
        contexts = self.generator(batch.frozen("mean0"), training=True)
        return self.cross_entropy(batch, contexts, task.classes)

    def teachers(self, client: State) -> list[State]:
        """The generator of the task's start, and then that of each earlier task."""
        found = [to_device(within("start", client), self.device)]
        if "owner" in client:
            pack = to_device(within("pack", client), self.device)
            owner = client["owner"].to(self.device)
            tasks = [task for task in client["owner"].unique().tolist() if task != FREE]
            for task in tasks[-self.settings.teachers :]:
                found.append(pack | {"body.weight": pack["body.weight"] * (owner <= task)})
        return found

    def distillations(self, batch: Batch, teachers: list[State], task: Task) -> list[Tensor]:
        means = batch.frozen("mean0")
        student = self.classify(batch, self.generator(means, training=True), task.seen).logits
        return [distillation(student, target) for target in self.taught(batch, teachers, task)]

    @torch.no_grad()
    def taught(self, batch: Batch, teachers: list[State], task: Task) -> Sequence[Tensor]:
        """Each teacher's logits, from one pass of the text tower for all."""
        means, names, count = batch.frozen("mean0"), self.names(task.seen), len(teachers)
        prompts = torch.stack([self.generator.using(w, means).mean(dim=0) for w in teachers])
        copies = Names(names.ids.repeat(count, 1), names.ends.repeat(count))
        text = self.backbone.text(prompts.repeat_interleave(len(task.seen), dim=0), copies)
        return self.backbone.logits(batch.frozen("image"), text).chunk(count, dim=1)

    def references(self, batch: Batch, teachers: list[State], task: Task) -> Tensor:
        """G [teachers, P]: the body's gradient of distillation from each, on this batch."""
        body = list(self.generator.body.parameters())
        losses = self.distillations(batch, teachers, task)
        found = [gradients(loss, body, self.backbone, retain_graph=True) for loss in losses]
        return torch.stack([parameters_to_vector(parts) for parts in found])

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.generator, message)
        teachers = self.teachers(client) if turn.task.past else []
        epochs = self.settings.epochs
        if turn.round == 0:
            self.train_head(teachers[:1], shard, turn)
            epochs -= 1
        if epochs:
            self.train_body(teachers, epochs, shard, turn)
        return snapshot(self.generator)

    def train_head(self, teachers: list[State], shard: Examples, turn: Turn) -> None:
        """One epoch. After the first task, each batch begins with a step of distillation."""

        def distil(batch: Batch) -> Losses:
            return {"distillation": self.distillations(batch, teachers, turn.task)[0]}

        def classify(batch: Batch) -> Losses:
            return self.losses(batch, turn.task)

        steps = [distil, classify] if teachers else [classify]
        fit(self.generator.head.parameters(), steps, shard, turn, self.for_epochs(1))

    def train_body(self, teachers: list[State], epochs: int, shard: Examples, turn: Turn) -> None:
        body, settings = list(self.generator.body.parameters()), self.for_epochs(epochs)
        conflicts: list[Tensor] = []

        def adjust(batch: Batch) -> None:
            current = [p.grad for p in body if p.grad is not None]
            references = self.references(batch, teachers, turn.task)
            flat = parameters_to_vector(current)
            flat, conflict = project(flat, references, self.settings.margin)
            parts = flat.split([gradient.numel() for gradient in current])
            for gradient, part in zip(current, parts, strict=True):
                gradient.copy_(part.view_as(gradient))
            conflicts.append(conflict)

        classify = partial(self.losses, task=turn.task)
        fit(body, classify, shard, turn, settings, adjust=adjust if teachers else None)
        if conflicts:
            turn.notes["projected_share"] = float(torch.stack(conflicts).float().mean())

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average(list(replies.values())))

    def closing(self) -> list[Exchange]:
        return [Exchange("teacher", self.end_task)]

    def end_task(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        for name in self.initial:
            del client[f"start/{name}"]
        if turn.task.index + 1 < self.setup.tasks:  # the last task's teacher would teach nothing
            self.pack(client, shard, turn)
        return {}

    def pack(self, client: State, shard: Examples, turn: Turn) -> None:
        """PackNet: train the body's free weights, keep the largest for this task, and tune those.

        This takes as many epochs as the task. The head trains throughout, and the biases train in
        the client's first task alone.
        """
        generator, settings, task = self.generator, self.settings, turn.task.index
        restore(generator, self.initial | within("pack", client))
        body = generator.body.weight
        owner = client.get("owner", torch.full(body.shape, FREE, dtype=torch.int16))
        owner = owner.to(self.device)
        trained = [body, generator.head.weight] if "owner" in client else generator.parameters()
        optimiser = optimiser_for(trained, settings)

        def train(weights: Tensor, epochs: int) -> None:
            with body.register_hook(lambda gradient: gradient * weights):
                losses = partial(self.losses, task=turn.task)
                fit(optimiser, losses, shard, turn, self.for_epochs(epochs))

        free = owner == FREE
        train(free, max(1, self.rounds * settings.epochs - settings.teacher_epochs))
        with torch.no_grad():
            if free.any():
                smallest = body[free].abs().quantile(1 - settings.kept_weights)
                owner = owner.masked_fill(free & (body.abs() >= smallest), task)
            body.mul_(owner != FREE)
        train(owner == task, settings.teacher_epochs)
        client.update(under("pack", snapshot(generator)), owner=keep(owner))

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.generator, message)
        return lambda batch: self.classify(
            batch, self.generator(batch.frozen("mean0"), training=False), classes
        )
