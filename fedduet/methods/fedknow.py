"""FedKNOW (Luopan et al., "FedKNOW: Federated Continual Learning with Signature Task Knowledge
Integration at Edge", ICDE 2023) on the prompt generator. A client keeps a pruned teacher of each
task, and turns every gradient so that it does not oppose distillation from any of them.

Departures: a teacher is pruned and tuned after its task, not trained alongside. Both layers train
together. As in the authors' code, teachers are not selected by dissimilarity (the latest are
used), and nothing is projected after aggregation.
"""

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from fedduet.data.stream import Classes, Task
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Predictor, Setup, Turn
from fedduet.federation.settings import About, Between
from fedduet.federation.state import (
    Message,
    Replies,
    State,
    average,
    restore,
    snapshot,
    to_device,
    under,
    within,
)
from fedduet.federation.training import Losses, fit, gradients
from fedduet.methods._generator import Generating, Generator, GeneratorSettings
from fedduet.methods._losses import distillation

ABOUT = About(
    "FedKNOW",
    features=True,
    batch_dependent=True,
    template=False,
    open_vocabulary=True,
    search={"lr": Between(1e-5, 1e-2), "softmax": [True, False]},
)
RIDGE, LONGEST = 1e-3, 50


class Settings(GeneratorSettings):
    lr: PositiveFloat = 1e-3
    batch_size: PositiveInt = 50
    weight_decay: NonNegativeFloat = 1e-4
    softmax: bool = True
    kept_weights: float = Field(0.1, gt=0, le=1)
    """ρ: the share of the first layer's weights that a teacher keeps."""
    teacher_epochs: PositiveInt = 2
    teachers: int = Field(10, ge=1, le=12)
    """k. The projection's work doubles with each."""
    margin: NonNegativeFloat = 0.5


def project(gradient: Tensor, references: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """g' for g [P] and G [R, P], and whether they conflicted.

    v* = argmin ½vᵀ(GGᵀ + εI)v + (Gg)ᵀv with v ≥ margin, and g' = g + Gᵀv*. Trying all 2^R sets of
    free coordinates at once is exact, cannot fail to converge, and never waits for the host.
    """
    count, device = len(references), gradient.device
    agreement = (references @ gradient).double()
    quadratic = (references @ references.T).double() + RIDGE * torch.eye(count, device=device)
    linear = agreement + margin * quadratic.sum(dim=1)  # of the excess over the margin
    free = (
        torch.arange(2**count, device=device)[:, None] >> torch.arange(count, device=device)
    ) & 1
    systems = quadratic * free[:, None] * free[:, :, None] + torch.diag_embed(1 - free)
    excess = torch.linalg.solve_ex(systems, -linear * free).result
    cost = torch.where((excess >= 0).all(dim=1), excess @ linear, torch.inf)
    best = excess.index_select(0, cost.argmin()[None])[0]
    turned = gradient + (best + margin).float() @ references
    conflict = (agreement < 0).any()
    return torch.where(
        conflict, turned * (LONGEST / turned.norm()).clamp(max=1), gradient
    ), conflict


class FedKNOW(Generating[Settings]):
    """A client keeps `teacher/TASK/…`, and during a task the generator at its `start/…` and its
    `local/…` one."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.generator = Generator(self.backbone, settings, relu=False, softmax=settings.softmax)

    def start(self) -> State:
        return snapshot(self.generator)

    def opening(self) -> list[Exchange]:
        return [Exchange("start", self.begin_task, self.send)]

    def begin_task(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        client.update(under("start", message) | under("local", message))
        return {}

    def losses(self, batch: Batch, task: Task) -> Losses:
        contexts = self.generator(batch.frozen("mean0"), training=True)
        return self.cross_entropy(batch, contexts, task.classes)

    def teachers(self, client: State, task: Task) -> list[tuple[State, list[Classes]]]:
        """Each teacher's weights, with the groups of classes that it speaks for."""
        stored = [
            (within(f"teacher/{i}", client), [classes]) for i, classes in enumerate(task.past)
        ]
        latest = [teacher for teacher in stored if teacher[0]][-self.settings.teachers :]
        everything = (within("start", client), list(dict.fromkeys(task.past)))
        return [(to_device(w, self.device), groups) for w, groups in [everything, *latest]]

    def references(self, batch: Batch, teachers: list[tuple[State, list[Classes]]]) -> Tensor:
        """G [teachers, P]: the gradient of distillation from each, on this batch."""
        means, parameters = batch.frozen("mean0"), list(self.generator.parameters())
        contexts = self.generator(means, training=True)
        student = {group: self.classify(batch, contexts, group).logits for group in teachers[0][1]}
        rows = []
        for weights, groups in teachers:
            with torch.no_grad():
                taught = self.generator.using(weights, means)
                target = self.classify(batch, taught, sum(groups, ())).logits
            loss = distillation(torch.cat([student[group] for group in groups], dim=1), target)
            found = gradients(loss, parameters, self.backbone, retain_graph=True)
            rows.append(parameters_to_vector(found))
        return torch.stack(rows)

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.generator, message)
        task, parameters = turn.task, list(self.generator.parameters())
        teachers = self.teachers(client, task) if task.past else []
        conflicts: list[Tensor] = []

        def adjust(batch: Batch) -> None:
            current = [p.grad for p in parameters if p.grad is not None]
            references = self.references(batch, teachers)
            flat, conflict = project(
                parameters_to_vector(current), references, self.settings.margin
            )
            for gradient, part in zip(
                current, flat.split([g.numel() for g in current]), strict=True
            ):
                gradient.copy_(part.view_as(gradient))
            conflicts.append(conflict)

        hook = adjust if teachers else None
        fit(parameters, lambda b: self.losses(b, task), shard, turn, self.settings, adjust=hook)
        if conflicts:
            turn.notes["projected_share"] = float(torch.stack(conflicts).float().mean())
        weights = snapshot(self.generator)
        client.update(under("local", weights))
        return weights

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average(list(replies.values())))

    def closing(self) -> list[Exchange]:
        return [Exchange("teacher", self.make_teacher)]

    def make_teacher(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        weights, settings, body = within("local", client), self.settings, self.generator.body.weight
        sizes = weights["body.weight"].abs().flatten()
        largest = sizes.topk(max(1, round(settings.kept_weights * len(sizes)))).indices
        kept = torch.zeros_like(sizes).index_fill(0, largest, 1).view(body.shape)
        restore(self.generator, weights | {"body.weight": weights["body.weight"] * kept})
        kept = kept.to(self.device)

        tuning = settings.model_copy(update={"epochs": settings.teacher_epochs})
        with body.register_hook(lambda gradient: gradient * kept):
            parameters = self.generator.parameters()
            fit(parameters, lambda batch: self.losses(batch, turn.task), shard, turn, tuning)
        for name in weights:
            del client[f"start/{name}"], client[f"local/{name}"]
        client.update(under(f"teacher/{turn.task.index}", snapshot(self.generator)))
        return {}

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.generator, message)
        return lambda batch: self.classify(
            batch, self.generator(batch.frozen("mean0"), training=False), classes
        )


METHOD = FedKNOW
