"""From a short rehearsal of a method to the time that its runs will take."""

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from fedduet import workload
from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device, device_name
from fedduet.data.source import source_of
from fedduet.data.stream import class_incremental
from fedduet.federation.jobs import Run
from fedduet.registry import declaration
from fedduet.rehearsal import Rehearsal, Seconds, random_images, random_model

CLIENTS, ROUNDS, BATCHES = 2, 2, 3
"""Of a rehearsal. Two rounds reach both of Fed-Duet's stages."""


class Pace(NamedTuple):
    """Seconds, and bytes of state."""

    step: float
    """For each image, each time that it is trained on."""
    once: float
    """For each image, once in its task: caches, and work after the rounds."""
    round: float
    """For each client in a round, beyond its steps."""
    task: float
    """For each client in a task, beyond its rounds."""
    predictor: float
    prediction: float
    common_bytes: int
    private_bytes: int

    def seconds(self, run: Run) -> float:
        (train, test), (trained, tested) = workload.images(run.data), workload.workload(run)
        about = declaration(run.method).about
        tasks, clients = run.partition.tasks, run.partition.clients
        train, test, tasks = train * run.steps / tasks, test * run.steps / tasks, run.steps
        rounds = run.settings.get("rounds", 1) * run.settings.get("participation", 1)
        predictors: float = tasks * (clients if about.personal else 1)
        if source_of(run.data).stream == "task":
            predictors = clients * tasks * (tasks + 1) / 2
        if about.inspected:
            predictors, tested = predictors + rounds * clients, tested + rounds * test / tasks
        training = (trained or train) * self.step + train * self.once
        protocol = tasks * clients * (rounds * self.round + self.task)
        return training + protocol + predictors * self.predictor + tested * self.prediction

    def checkpoint_bytes(self, run: Run) -> int:
        return self.common_bytes + run.partition.clients * self.private_bytes


class Stopwatch:
    """One backbone on the user's device, for the rehearsals of all methods."""

    def __init__(self, runs: list[Run]) -> None:
        device = choose_device()
        self.backbone = Backbone(random_model(runs[0].weights), device, runs[0].precision)
        self.hardware = device_name(device)
        self.image = math.inf
        """Seconds for one image's frozen features, once a method has been timed."""

    def pace(self, runs: list[Run]) -> Pace:
        """For runs of one method. The first of two tasks warms up, and the second is timed.

        Cost is linear in the classes of a task, so their mean, weighted by work, stands for all.
        """
        work = [workload.workload(run).passes for run in runs]
        classes = round(fmean(map(workload.task_classes, runs), work))
        shards = (
            workload.images(r.data)[0] / r.partition.tasks / r.partition.clients for r in runs
        )
        settings = runs[0].settings | ({"rounds": ROUNDS} if "rounds" in runs[0].settings else {})
        settings |= {"participation": 1} if "participation" in settings else {}
        largest = BATCHES * settings.get("batch_size", 16)
        count = CLIENTS * max(2, min(largest, round(fmean(shards, work))))

        caching: Seconds = defaultdict(float)
        with random_images(self.backbone, count, caching) as images:
            images.features("image")
            tasks = class_incremental(range(2 * classes), 2)
            rehearsal = Rehearsal(runs[0].method, settings, images, tasks, CLIENTS)
            *rounds, closing = [rehearsal.learn(task) for task in tasks][-1]
            testing = rehearsal.test(tasks[-1].seen)
        self.image = min(self.image, caching["features"] / count)
        rounds = rounds or [defaultdict(float)]
        once = sum(own["passes"] for own in rounds) + closing["passes"] + closing["steps"]
        return Pace(
            fmean(own["steps"] for own in rounds) / count / settings.get("epochs", 1),
            once / count,
            fmean(own["rest"] for own in rounds) / CLIENTS,
            closing["rest"] / CLIENTS,
            testing["predictor"],
            testing["predictions"] / count,
            *rehearsal.state_bytes(),
        )
