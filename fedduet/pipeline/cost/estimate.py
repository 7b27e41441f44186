"""From counted work to time and memory: on an RTX 4090, and to ask a cluster for.

All the rates but CALL_SECONDS are assumptions. docs/performance.md gives the method.
No key depends on this module, so an estimate can be corrected without repeating any run.
"""

import math
from functools import cache
from statistics import fmean
from typing import NamedTuple

from fedduet.backbone.jobs import Features, Student
from fedduet.core.job import Job
from fedduet.data.jobs import Data
from fedduet.data.source import source_of
from fedduet.evaluation.jobs import Inversion
from fedduet.pipeline.cost import counts, work
from fedduet.pipeline.cost.counts import BATCH, TEST_BATCH, Cost, Count
from fedduet.runs.jobs import Run

CALL_SECONDS = 25e-6
"""Steps that wait for the host took 18 to 30 µs for each call, on three machines with an H100."""
UPLOAD_SECONDS = 2e-9
"""For each byte of an upload, which the host copies, averages, compares and loads again."""
START_SECONDS = 30
CARD_MB = 24 * 2**30 / 1e6
RESIDENT_MB = 2500
"""What any run keeps on a card: CUDA itself, the backbone, and the dataset's images or features."""
MOST_SHARING = 4
"""Unless `runs_per_gpu` says otherwise. So many runs keep a card busy with any method."""
MARGIN = 2
"""A request is for so many times the estimate, since a site's cards may be slower."""
PREPARED_PER_SECOND = 300


class Device(NamedTuple):
    """Operations a second in 16 and in 32 bits, and bytes a second."""

    half: float
    single: float
    bandwidth: float

    def seconds(self, count: Count) -> float:
        return count.half / self.half + count.single / self.single + count.moved / self.bandwidth


RTX_4090 = Device(80e12, 40e12, 800e9)
"""About half of its peak rates of arithmetic, and four fifths of its memory's."""
TWO_CORES = Device(100e9, 100e9, 20e9)


class Seconds(NamedTuple):
    alone: float
    """With the device to itself."""
    busy: float
    """Of those, the device works for so many. In the rest it waits for the host."""

    def among(self, sharing: int) -> float:
        """How long it takes while so many like it share the device."""
        return max(self.alone, sharing * self.busy)


def _row(run: Run) -> str:
    """A method that was never counted stands in as one that is built like it."""
    variant = f"{run.method}:{run.row.partition(';')[0]}"
    like = "pfedmoap" if run.features and "runs_tower" not in run.traits else "fed_lwf"
    return next(row for row in (variant, run.method, like) if row in counts.rows())


def _costs(run: Run) -> tuple[Cost, ...]:
    """In each of its tasks."""
    grows = source_of(run.data).stream != "domain"
    return _costs_of(_row(run), run.steps, work.task_classes(run), grows)


@cache
def _costs_of(row: str, tasks: int, classes: float, grows: bool) -> tuple[Cost, ...]:
    seen = [classes * (task + 1 if grows else 1) for task in range(tasks)]
    return tuple(counts.cost(row, task, classes, seen[task]) for task in range(tasks))


def tower_passes(job: Job) -> float:
    """Of one image, forward through the frozen tower."""
    if isinstance(job, Features):
        return work.encoded(job)
    if isinstance(job, Student):
        return 3 * job.steps * job.images_per_step
    if isinstance(job, Inversion):  # each step is in float32, and goes backward too
        return 4 * len(job.attacks) * max(job.steps)
    if isinstance(job, Run) and job.features and job.settings.get("random_crop"):
        return work.work(job).trained
    return 0


def seconds(job: Job, device: Device = RTX_4090) -> Seconds:
    """The host launches operators while the device works, so a step takes the longer of the two."""
    image = _costs_of("fedavg", 1, 10, True)[0].test
    busy = tower_passes(job) / TEST_BATCH * device.seconds(image)
    alone = START_SECONDS + busy
    if isinstance(job, Run):
        done, costs = work.work(job), _costs(job)
        kinds = (
            ("step", done.trained, job.settings.get("batch_size", BATCH), BATCH),
            ("once", done.images, BATCH, BATCH),
            ("test", done.tested, TEST_BATCH, TEST_BATCH),
        )
        for name, images, batch, counted_batch in kinds:
            for count in (getattr(cost, name) for cost in costs):
                on_device = images / len(costs) / counted_batch * device.seconds(count)
                on_host = images / len(costs) / batch * count.calls * CALL_SECONDS
                alone, busy = alone + max(on_device, on_host), busy + on_device
        alone += done.client_rounds * fmean(cost.upload for cost in costs) * UPLOAD_SECONDS
    return Seconds(alone, busy)


def card_megabytes(run: Run) -> float:
    batches = max(1, run.settings.get("batch_size", BATCH) / BATCH)
    if work.is_light(run):  # its memory goes to texts, whatever the batch
        batches = 1
    return RESIDENT_MB + batches * max(cost.memory for cost in _costs(run)) / 1e6


def sharing(job: Job, wanted: int | None = None, card_mb: float = CARD_MB) -> int:
    """How many such jobs share a card. Other jobs than runs keep one busy on their own."""
    if not isinstance(job, Run):
        return 1
    return wanted or max(1, min(MOST_SHARING, int(card_mb // card_megabytes(job))))


def minutes(job: Job, on_cpu: bool = False, among: int = 1) -> int:
    """To ask a cluster for, while `among` such jobs share the device."""
    if isinstance(job, Data):  # it never has a GPU
        needed = sum(work.images(job)) / PREPARED_PER_SECOND
    else:
        needed = MARGIN * seconds(job, TWO_CORES if on_cpu else RTX_4090).among(among)
    return (5 if isinstance(job, Run) and not on_cpu else 30) + math.ceil(needed / 60)


def megabytes(job: Job) -> int:
    """Host memory. Under full tuning each client has an upload, and up to two more copies."""
    if not isinstance(job, Run):
        return 8000
    full_tuning = "fedduet.methods.fedavg" in job.unit.hashes()
    return 12000 + job.partition.clients * (2400 if full_tuning else 400)
