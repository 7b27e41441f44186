"""How often a run does each thing that takes time, and a timed pace at which it does them."""

import math
from typing import NamedTuple

from fedduet.backbone.jobs import Features
from fedduet.core.job import Job
from fedduet.data.jobs import Data
from fedduet.data.source import source_of
from fedduet.runs.jobs import Run


class Work(NamedTuple):
    """How often a run does each thing that takes time."""

    trained: float
    """Images, each time that they are trained on."""
    images: float
    """Images, once in their task: caches, and work after the rounds."""
    client_rounds: float
    client_tasks: float
    predictors: float
    tested: float


class Pace(NamedTuple):
    """Seconds for each item of `Work`, in its order; and bytes of state."""

    step: float
    once: float = 0
    round: float = 0
    task: float = 0
    predictor: float = 0
    prediction: float = 0
    common_bytes: int = 0
    private_bytes: int = 0

    def seconds(self, run: Run) -> float:
        return sum(count * seconds for count, seconds in zip(work(run), self, strict=False))

    def checkpoint_bytes(self, run: Run) -> int:
        return self.common_bytes + run.partition.clients * self.private_bytes


def images(data: Data) -> tuple[float, float]:
    """The training and test images that the official archives would give."""
    origin = source_of(data)
    size = origin.size
    groups = size.classes * (len(origin.parts) if origin.stream == "domain" else 1)
    train = min(size.train, groups * (data.train_per_class or math.inf))
    if data.validation:
        return train * (1 - data.validation), train * data.validation
    return train, min(size.test, groups * (data.test_per_class or math.inf))


def encoded(job: Features) -> float:
    """The images that a cache holds."""
    train, test = images(job.data)
    return test if job.test_only else train + test


def work(run: Run) -> Work:
    settings, tasks, clients = run.settings, run.steps, run.partition.clients
    train, test = (count / run.partition.steps for count in images(run.data))  # of one task
    each_task = settings.get("rounds", 1)
    rounds = (tasks - 1) * each_task + (run.stop_after_round or each_task)
    taken = rounds * settings.get("participation", 1)
    scorings = tasks * (tasks + 1) / 2
    predictors: float = tasks * (clients if "personal" in run.traits else 1)
    if source_of(run.data).stream == "task":
        predictors = clients * scorings
    if "inspected" in run.traits:  # it is also scored after each round of the first task
        traced = min(each_task, rounds)
        predictors, scorings = predictors + traced * clients, scorings + traced
    scorings *= clients if run.evaluation == "full" and "personal" in run.traits else 1
    trained = train * taken * settings.get("epochs", 1)
    return Work(
        trained, train * tasks, taken * clients, tasks * clients, predictors, test * scorings
    )


def task_classes(run: Run) -> float:
    origin = source_of(run.data)
    return origin.size.classes / (1 if origin.stream == "domain" else run.partition.tasks)


def is_light(job: Job) -> bool:
    """Whether it is a run that reads cached features in place of running the image tower."""
    if not (isinstance(job, Run) and job.features):
        return False
    return "runs_tower" not in job.traits and not job.settings.get("random_crop")


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"
