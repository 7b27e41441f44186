"""What a grid still needs before it starts: runs, downloads, disk and device time."""

import time
from collections import Counter
from pathlib import Path

from fedduet.backbone.jobs import Features, Pruned, Student, Weights
from fedduet.core.compute import AUTO, Compute
from fedduet.core.job import Job, with_inputs
from fedduet.data.jobs import Data
from fedduet.data.source import source_of
from fedduet.pipeline.cost import estimate
from fedduet.pipeline.cost.work import duration, encoded, images
from fedduet.runs.jobs import Run

FEATURE_KB, WEIGHTS_MB, RECORD_MB, INSPECTION_MB = 26.6, 600, 0.3, 4.2
"""At ViT-B/16's size."""
OTHER_JOBS = "features, students, inversions"


class Forecast:
    def __init__(self, jobs: list[Job], results: Path, again: bool = False) -> None:
        """With `again`, the `jobs` count even if they have finished. Their inputs do not."""
        self.planned = sum(isinstance(job, Run) for job in jobs)
        waiting = {job.key: job for job in jobs if again or not job.output(results).exists()}
        needed = with_inputs(waiting.values())
        self.jobs = [j for j in needed if j.key in waiting or not j.output(results).exists()]
        self.runs = [job for job in self.jobs if isinstance(job, Run)]

    def disk(self) -> dict[str, float]:
        """Megabytes by kind."""
        data = [job for job in self.jobs if isinstance(job, Data) and not job.whole]
        features = [job for job in self.jobs if isinstance(job, Features)]
        backbones = [job for job in self.jobs if isinstance(job, Weights | Pruned | Student)]
        inspected = sum("inspected" in run.traits for run in self.runs)
        return {
            "downloads": sum(self._downloads().values()),
            "images": sum(sum(images(d)) * source_of(d).size.image_kb for d in data) / 1000,
            "features": sum(map(encoded, features)) * FEATURE_KB / 1000,
            "weights": WEIGHTS_MB * len(backbones),
            "records": RECORD_MB * len(self.runs) + INSPECTION_MB * inspected,
        }

    def needs(self) -> str:
        """All but the time, which alone needs torch and the device."""
        return "\n".join(
            [
                f"Runs: {len(self.runs)} to do, of {self.planned}",
                _sizes("Downloads", self._downloads()),
                _sizes("Disk, with a backbone of ViT-B/16's size", self.disk()),
            ]
        )

    def hours(self, runs_per_gpu: int | None = None) -> dict[str, tuple[float, float]]:
        """By method, a card's estimated hours with one run at a time, and with the card shared."""
        runs = Counter(run.method for run in self.runs)
        hours: dict[str, tuple[float, float]] = {}
        for job in self.jobs:
            if isinstance(job, Run):
                name = f"{job.method}, {runs[job.method]} runs"
            elif estimate.tower_passes(job):
                name = OTHER_JOBS
            else:
                continue
            seconds, among = estimate.seconds(job), estimate.sharing(job, runs_per_gpu)
            alone, shared = hours.get(name, (0, 0))
            hours[name] = alone + seconds.alone / 3600, shared + seconds.among(among) / among / 3600
        return hours

    def estimated_time(self, runs_per_gpu: int | None = None) -> str:
        """It needs neither torch nor a device."""
        hours = self.hours(runs_per_gpu)
        hours["in all"] = sum(a for a, _ in hours.values()), sum(s for _, s in hours.values())
        return "\n".join(
            [
                f"{'Estimated hours on one RTX 4090':34} one run at a time  with the card shared",
                *(f"  {name:32} {a:17.1f} {shared:21.1f}" for name, (a, shared) in hours.items()),
                "This is an estimate, and nothing was timed. It takes each method's counted calls,",
                "arithmetic and memory traffic on ViT-B/16, at assumed rates for that card.",
                "docs/performance.md has the method. On a GPU, `fedduet plan` times the runs.",
            ]
        )

    def time(self, compute: Compute = AUTO) -> str:
        """Times each method briefly on this machine's device."""
        started = time.perf_counter()
        from fedduet.pipeline.cost.stopwatch import Stopwatch

        watch = Stopwatch(self.runs, compute)
        start_up = time.perf_counter() - started  # each job pays for the imports and the model
        counts = Counter(run.method for run in self.runs)
        seconds: dict[str, float] = {}
        checkpoint = 0
        for method, count in counts.items():
            runs = [run for run in self.runs if run.method == method]
            with compute.thread_limit():
                pace = watch.pace(runs)
            seconds[f"{method}, {count} runs"] = sum(start_up + pace.seconds(run) for run in runs)
            checkpoint = max(checkpoint, *map(pace.checkpoint_bytes, runs))
        others = [job for job in self.jobs if not isinstance(job, Run)]
        if passes := list(filter(None, map(estimate.tower_passes, others))):
            seconds[OTHER_JOBS] = len(passes) * start_up + sum(passes) * watch.image
        total = sum(seconds.values())
        hours = f"{total / 3600:.2f} device-hours"
        return "\n".join(
            [
                f"Checkpoints: up to {size_text(checkpoint / 1e6)} for each job while it runs",
                f"Time on {watch.hardware}: about {duration(total)}, or {hours}",
                *(f"  {name:32} {duration(spent)}" for name, spent in seconds.items()),
            ]
        )

    def _downloads(self) -> dict[str, float]:
        """Megabytes by name. A dataset counts whole if any of its files is missing."""
        missing, found = {job.key for job in self.jobs}, {}
        data = [job for job in self.jobs if isinstance(job, Data)]
        for dataset in sorted(data, key=lambda job: -len(job.archives)):
            if keys := missing & {archive.key for archive in dataset.archives}:
                found[source_of(dataset).label] = float(source_of(dataset).size.download_mb)
                missing -= keys
        weights = (job.source for job in self.jobs if isinstance(job, Weights))
        return found | {name: WEIGHTS_MB for name in weights if not name.startswith("local-dir:")}


def _sizes(title: str, megabytes: dict[str, float]) -> str:
    lines = [f"  {name:32} {size_text(size)}" for name, size in megabytes.items() if size]
    return "\n".join(
        [f"{title}: {size_text(sum(megabytes.values())) if lines else 'none'}", *lines]
    )


def size_text(megabytes: float) -> str:
    return f"{megabytes / 1000:.1f} GB" if megabytes >= 1000 else f"{max(1, megabytes):.0f} MB"
