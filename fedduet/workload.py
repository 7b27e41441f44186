"""The size of a job before it runs, and the time and memory to ask a cluster for.

No key depends on this module, so an estimate can be corrected without repeating any run.
"""

import math
from typing import NamedTuple

from fedduet.backbone.jobs import Features
from fedduet.data.jobs import Data
from fedduet.data.source import source_of
from fedduet.federation.jobs import Run
from fedduet.job import Job
from fedduet.registry import declaration

IMAGES_PER_SECOND = 300
"""Forward passes of ViT-B/16, or images decoded. It is meant to be slow for any current GPU."""


class Workload(NamedTuple):
    """Images, counted each time that they are used."""

    trained: float
    tested: float

    @property
    def passes(self) -> float:
        """A training step costs about three forward passes."""
        return 3 * self.trained + self.tested


def images(data: Data) -> tuple[float, float]:
    """The training and test images that the official archives would give."""
    origin = source_of(data)
    size = origin.size
    groups = size.classes * (len(origin.parts) if origin.stream == "domain" else 1)
    train = min(size.train, groups * (data.train_per_class or math.inf))
    if data.validation:
        return train * (1 - data.validation), train * data.validation
    return train, min(size.test, groups * (data.test_per_class or math.inf))


def workload(run: Run) -> Workload:
    (train, test), settings = images(run.data), run.settings
    uses = math.prod(settings.get(name, 1) for name in ("rounds", "epochs", "participation"))
    each = run.evaluation == "full" and declaration(run.method).about.personal
    learned = (
        run.steps
        - 1
        + (run.stop_after_round or settings.get("rounds", 1)) / settings.get("rounds", 1)
    )
    tasks, clients = run.partition.tasks, run.partition.clients if each else 1
    scorings = run.steps * (run.steps + 1) / 2 / tasks * clients
    return Workload(train * uses * ("rounds" in settings) * learned / tasks, test * scorings)


def task_classes(run: Run) -> float:
    origin = source_of(run.data)
    return origin.size.classes / (1 if origin.stream == "domain" else run.partition.tasks)


def minutes(job: Job) -> int:
    passes = 0.0
    if isinstance(job, Run):
        passes = workload(job).passes
    elif isinstance(job, Data | Features):
        passes = sum(images(job if isinstance(job, Data) else job.data))
    return 30 + math.ceil(passes / IMAGES_PER_SECOND / 60)


def megabytes(job: Job) -> int:
    """Host memory. Under full tuning each client has an upload, and up to two more copies."""
    if not isinstance(job, Run):
        return 8000
    full_tuning = issubclass(declaration(job.method).settings, declaration("fedavg").settings)
    return 12000 + job.partition.clients * (2400 if full_tuning else 400)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"
