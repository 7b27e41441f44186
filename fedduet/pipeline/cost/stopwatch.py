"""Measuring a method's pace in a short run on this machine."""

import math
from collections import defaultdict
from statistics import fmean

from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device, device_name
from fedduet.core.compute import AUTO, Compute
from fedduet.data.stream import class_incremental
from fedduet.pipeline.cost import estimate, work
from fedduet.pipeline.cost.timed_run import Seconds, TimedRun, random_images, random_model
from fedduet.pipeline.cost.work import Pace
from fedduet.runs.jobs import Run

CLIENTS, ROUNDS, BATCHES = 2, 2, 3
"""Of a timed run. Two rounds reach both of Fed-Duet's stages."""


class Stopwatch:
    """One backbone on the user's device, for timing all methods."""

    def __init__(self, runs: list[Run], compute: Compute = AUTO) -> None:
        device = choose_device(compute)
        self.backbone = Backbone(
            random_model(runs[0].weights), device, runs[0].precision, compute.compile
        )
        with compute.thread_limit():
            self.hardware = device_name(device)
        self.image = math.inf
        """Seconds for one image's frozen features, once a method has been timed."""

    def pace(self, runs: list[Run]) -> Pace:
        """For runs of one method."""
        if self.backbone.device.type == "cuda":
            # A GPU prepares its kernels for each new shape, which outweighs so few steps.
            self._timed(runs)
        return self._timed(runs)

    def _timed(self, runs: list[Run]) -> Pace:
        """The first of two tasks warms up, and the second is timed.

        Cost is linear in the classes of a task, so their mean, weighted by work, stands for all.
        """
        weights = [estimate.seconds(run).alone for run in runs]
        classes = round(fmean(map(work.task_classes, runs), weights))
        shards = (work.images(r.data)[0] / r.partition.tasks / r.partition.clients for r in runs)
        settings = runs[0].settings | ({"rounds": ROUNDS} if "rounds" in runs[0].settings else {})
        settings |= {"participation": 1} if "participation" in settings else {}
        largest = BATCHES * settings.get("batch_size", 16)
        count = CLIENTS * max(2, min(largest, round(fmean(shards, weights))))

        caching: Seconds = defaultdict(float)
        with random_images(self.backbone, count, caching) as images:
            images.features("image")
            tasks = class_incremental(range(2 * classes), 2)
            timed_run = TimedRun(
                runs[0].method, settings, images, tasks, CLIENTS, runs[0].user_code
            )
            first, (*rounds, closing) = (timed_run.learn(task) for task in tasks)
            testing = timed_run.test(tasks[-1].seen)
        self.image = min(self.image, caching["features"] / count)
        rounds = rounds or [defaultdict(float)]
        once = sum(phase["passes"] for phase in rounds) + closing["passes"] + closing["steps"]
        steps = fmean(phase["steps"] for phase in rounds)
        if not steps:  # as in STSA, which trains in its first task alone
            length = fmean((run.partition.tasks for run in runs), weights)
            steps = sum(phase["steps"] for phase in first[:-1]) / len(rounds) / length
        return Pace(
            steps / count / settings.get("epochs", 1),
            once / count,
            fmean(phase["rest"] for phase in rounds) / CLIENTS,
            closing["rest"] / CLIENTS,
            testing["predictor"],
            testing["predictions"] / count,
            *timed_run.state_bytes(),
        )
