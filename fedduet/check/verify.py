"""Training a finished run again, apart from the stored one, and comparing the two."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fedduet.backbone.jobs import Weights
from fedduet.core.errors import UserError
from fedduet.core.job import with_inputs
from fedduet.data.jobs import Archive
from fedduet.data.schedules import JOINT
from fedduet.paper.measures import Stored
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.cost import estimate
from fedduet.pipeline.cost.forecast import Forecast
from fedduet.pipeline.cost.work import duration
from fedduet.pipeline.local_files import LocalFiles
from fedduet.pipeline.plan import Plan
from fedduet.runs.bundle import record_with
from fedduet.runs.jobs import Run

KEYS = (
    "archives",
    "store",
    "own_methods",
    "datasets",
    "data_options",
    "backbone",
    "device",
    "threads",
)
"""Those of the configuration that say where things are, and where a run is computed."""
ACCURACY_POINTS = 1.0
LOSS_SHARE, SMALLEST_LOSS = 0.05, 0.2
"""A loss may differ by this share of itself, or of the smallest loss if it is below that."""


class Compared(NamedTuple):
    name: str
    stored: float
    again: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return abs(self.again - self.stored) <= self.tolerance + 1e-9


def find(key: str, folders: Sequence[Path]) -> Stored:
    """From the first of the folders that has it."""
    for folder in folders:
        if path := record_with(key, folder):
            return Stored(path)
    places = " or ".join(map(str, folders))
    raise UserError(f"no run in {places} has the key {key!r}. `fedduet runs` lists the keys.")


class Verification:
    """It trains in `results/verified`, which shares only downloads with the other results."""

    def __init__(self, stored: Stored, plan: Plan, task: int | None, round_: int | None) -> None:
        self.stored, self._plan, self.folder = stored, plan, plan.results / "verified"
        self._files = LocalFiles(plan.results)
        fields = self._located(stored.record.run)
        if stored.job.user_code and stored.job.method in plan.methods.files:
            fields["user_code"] = plan.methods.user_code(stored.job.method)
        elif stored.job.user_code:
            raise UserError(f"name the file of {stored.job.method} under `own_methods`.")
        run = Run.from_record(fields)
        if run.features and not plan.methods.declaration(run.method).trains:
            # Earlier releases encoded the training images for it too. The key is the same.
            run = run.replaced(features=run.features.replaced(test_only=True))
        if run.key != stored.record.key:
            raise UserError(
                "this run would have another key here, so its code or its data is not this "
                "checkout's. Verify it at the commit that made it."
            )
        self.run = _stopped(run, task, round_)

    def _located(self, fields: Any) -> Any:
        """A record says where its files were on its own machine. These are this machine's."""
        if not isinstance(fields, dict):
            return fields
        config = self._plan.config
        located = {n: v if n == "settings" else self._located(v) for n, v in fields.items()}
        if fields.get("archives"):
            is_official = self.stored.record.data["official"]
            archives = self._files.archives(fields["name"], config.archives, is_official)
            if [a.sha256 for a in archives] != [a["sha256"] for a in fields["archives"]]:
                raise UserError(
                    f"this run read an unofficial copy of {fields['name']}. Name the folder that "
                    "holds the same copy under `archives`."
                )
            located["archives"] = archives
        if fields.get("own"):
            for name in self._plan.listed_datasets:
                if (data := self._plan.data(name)).own and data.name == fields["name"]:
                    located |= {"found": data.found, "reading": data.reading}
            if not Path(located["found"]).exists():
                raise UserError(f"name the path of {fields['own']['label']} under `datasets`.")
        weights = self._plan.weights
        if isinstance(weights, Weights) and fields.get("identity") == weights.identity:
            located["source"] = weights.source
        return located

    def share_downloads(self) -> None:
        for name in ("archives", "backbones"):
            shared, link = self._plan.results / "store" / name, self.folder / "store" / name
            shared.mkdir(parents=True, exist_ok=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(Path("..", "..", "store", name))

    def cost(self) -> str:
        ahead = Forecast([self.run], self.folder, again=True)
        devices = estimate.TWO_CORES, estimate.RTX_4090
        busy = (sum(estimate.seconds(job, each).busy for job in ahead.jobs) for each in devices)
        on_cpu, on_gpu = (duration(estimate.START_SECONDS + seconds) for seconds in busy)
        record = self.stored.record
        took, device = duration(sum(record.seconds.values())), record.environment["device"]
        return "\n".join(
            [
                f"Verifying {self.run.name}, key {record.key}.",
                f"The stored run took {took} on {device}, without preparing its inputs.",
                ahead.needs(),
                f"Estimated time at ViT-B/16's size: {on_cpu} on two cores, {on_gpu} on a GPU.",
            ]
        )

    def compare(self) -> list[Compared]:
        """Accuracies after whole tasks, and losses in the rounds of a task that was cut short."""
        compute = self._plan.config.compute()
        # An earlier verification that has finished is done again. One that was stopped goes on.
        if self.run.output(self.folder).exists():
            shutil.rmtree(self.run.output(self.folder).parent)
            shutil.rmtree(self.folder / "store" / "finished")
        for job in with_inputs([self.run]):
            if isinstance(job, Archive | Weights):  # under the same lock as any other job's
                ensure(job, self._plan.results, compute)
        again, run = Stored(ensure(self.run, self.folder, compute)), self.run
        is_cut = run.stop_after_round and run.key != self.stored.record.key
        pairs = zip(self.stored.accuracy.steps, again.accuracy.steps, strict=False)
        compared = [
            Compared(f"accuracy after task {number}", *pair, ACCURACY_POINTS)
            for number, pair in enumerate(pairs, start=1)
        ]
        if is_cut:
            compared[-1:] = _losses(self.stored, again, run.steps - 1, run.stop_after_round or 0)
        if not compared:
            raise UserError("this method notes no losses, so it can only be compared after a task.")
        return compared


def _stopped(run: Run, task: int | None, round_: int | None) -> Run:
    """A stop that is not before the run's own end changes nothing."""
    if any(stop is not None and stop < 1 for stop in (task, round_)):
        raise UserError("tasks and rounds count from 1.")
    rounds = run.settings.get("rounds", 1)
    task = task or (1 if round_ else run.steps)
    round_ = min(round_ or rounds, rounds)
    if (task, round_) >= (run.steps, run.stop_after_round or rounds):
        return run
    if run.partition.schedule == JOINT:
        raise UserError("a joint run learns all tasks at once, so it cannot stop early.")
    return run.replaced(stop_after_task=task, stop_after_round=round_ if round_ < rounds else None)


def _losses(stored: Stored, again: Stored, task: int, rounds: int) -> Iterator[Compared]:
    before, now = (_mean_notes(run, task, rounds) for run in (stored, again))
    for name, value in before.items():
        tolerance = LOSS_SHARE * max(abs(value), SMALLEST_LOSS)
        yield Compared(name, value, now.get(name, float("nan")), tolerance)


def _mean_notes(run: Stored, task: int, rounds: int) -> dict[str, float]:
    """Over the clients. The loss scale belongs to the hardware."""
    noted = defaultdict(list)
    for entry in run.record.exchanges:
        if entry["task"] == task and 0 <= entry["round"] < rounds:
            for notes in entry["notes"].values():
                for name in sorted(notes.keys() - {"loss_scale"}):
                    noted[f"{name} in round {entry['round'] + 1}"].append(notes[name])
    return {name: fmean(values) for name, values in noted.items()}


def as_text(compared: Sequence[Compared]) -> str:
    lines = [f"{'':34}{'stored':>10}{'again':>10}{'difference':>12}{'tolerance':>11}"]
    for name, stored, again, tolerance in compared:
        lines.append(
            f"{name:34}{stored:10.3f}{again:10.3f}{again - stored:+z12.3f}{tolerance:11.3f}"
        )
    if all(each.stored == each.again for each in compared):
        return "\n".join([*lines, "The runs are identical in these values."])
    if all(each.agrees for each in compared):
        return "\n".join([*lines, "The runs agree within the tolerance."])
    names = ", ".join(each.name for each in compared if not each.agrees)
    return "\n".join([*lines, f"The runs differ by more than the tolerance, in: {names}."])
