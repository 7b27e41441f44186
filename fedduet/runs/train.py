"""One run, from its stored inputs to its record."""

import logging
import platform
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedduet.backbone import cache
from fedduet.backbone.anchors import read_anchors
from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device, device_name
from fedduet.backbone.jobs import Features
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import Diverged, UserError
from fedduet.core.files import locked, sha256
from fedduet.data.jobs import Data
from fedduet.data.partition import read_scenario
from fedduet.data.store import Store
from fedduet.data.stream import Task
from fedduet.evaluation.evaluator import Evaluator
from fedduet.evaluation.retention import retained
from fedduet.federation.counts import Counts
from fedduet.federation.examples import Images
from fedduet.federation.link import size
from fedduet.federation.loop import Federation
from fedduet.federation.method import Setup
from fedduet.federation.record import ARRAYS, FORMAT, IMPORTED, Record
from fedduet.plugins.own_methods import import_method, method_file
from fedduet.runs.checkpoint import Checkpoint, Checkpointer
from fedduet.runs.jobs import CHECKPOINT, Run
from fedduet.runs.provenance import provenance
from fedduet.runs.stops import Stops
from fedduet.runs.tracking import Tracker
from fedduet.runs.vetting import vet

log = logging.getLogger(__name__)
DATA_FACTS = ("label", "official", "stream", "n_train", "n_test")
LIBRARIES = ("torch", "torchvision", "open_clip_torch", "numpy", "pillow", "scikit-learn")


def build(job: Run, results: Path, compute: Compute = AUTO) -> None:
    if _restored(job, results):
        return
    with Checkpointer(job.output(results).with_name(CHECKPOINT)) as checkpointer:
        training = Training(job, results, checkpointer, compute)
        try:
            training.finish()
        except Diverged as error:
            if not job.trial:
                raise
            training.forfeit(str(error))
        training.write(job.output(results))
    training.stops.remove_earlier()


def spare_record(job: Run, results: Path) -> Path:
    """A second copy. After a kill, Snakemake deletes the output of a job that finished unseen."""
    return results / "store" / "finished" / f"{job.key}.json"


def _restored(job: Run, results: Path) -> bool:
    try:
        record = Record.read(spare_record(job, results))
        record.check_arrays(job.output(results).with_name(ARRAYS))
    except UserError:
        return False
    record.write(job.output(results))
    log.info("%s: it had finished, so its record is put back", job.name)
    return True


def _features(job: Features, results: Path, compute: Compute, name: str) -> np.ndarray:
    """A cache of version 1 lacks the last blocks' tokens, and is made anew when one is read."""
    manifest = job.output(results)
    if name.startswith("last"):
        with locked(job.lock(results)):
            if "last1" not in cache.FORMAT.read_json(manifest)["widths"]:
                log.info("the cached features lack %s, so they are computed again", name)
                job.build(results, compute)
    return cache.read_features(manifest, name)


def _images(
    run: Run,
    data: Data,
    features: Features | None,
    backbone: Backbone,
    results: Path,
    compute: Compute,
) -> Images:
    read = partial(_features, features, results, compute) if features else None
    crop_tests = run.protocol == "authors"
    return Images(Store(data.output(results)), backbone, read, crop_tests)


class Training:
    """A federation and its evaluator, which can be saved after any client's work."""

    def __init__(
        self,
        job: Run,
        results: Path,
        checkpointer: Checkpointer,
        compute: Compute = AUTO,
        vetting: bool = True,
    ) -> None:
        self.job, self.checkpointer = job, checkpointer
        split, device = job.partition, choose_device(compute)
        folder = job.weights.output(results).parent
        backbone = Backbone.load(folder, device, job.precision, compute.compile)
        self.images = _images(job, job.data, job.features, backbone, results, compute)
        self._unseen = job.unseen and _images(
            job, job.unseen, job.unseen_features, backbone, results, compute
        )
        store = self.images.store
        anchors = torch.tensor(read_anchors(job.anchors.output(results))) if job.anchors else None
        self.scenario = scenario = read_scenario(split, store, results)
        store.steps = scenario.steps
        self.tasks, self.owners = scenario.learned[: job.steps], scenario.owners
        self._scored = scenario.scored[: job.steps]

        setup = Setup(
            backbone,
            store.classes,
            split.clients,
            len(scenario.learned),
            anchors,
            store.manifest["stream"],
            job.template,
            job.underscores,
        )
        for name, checksum in job.files.items():
            if sha256(method_file(job.method, job.user_code).parent / name) != checksum:
                raise UserError(f"{name} has changed since this run was planned. Call again.")
        if job.user_code and vetting:
            images_on = partial(
                _images, job, job.data, job.features, results=results, compute=compute
            )
            vet(job, results, setup, self.tasks, images_on)
        module = import_method(job.method, job.user_code)
        settings = module.Settings(**job.settings)
        self._kind = module.METHOD
        self.federation = Federation(self._kind, settings, setup, split.seed)
        self.evaluator = Evaluator(
            self.images, self.owners, split.clients, job.evaluation, split.seed, module.ABOUT
        )
        precision = str(backbone.precision).removeprefix("torch.")
        if compute.compile:
            precision += ", compiled"
        log.info("%s: on %s, in %s", job.name, device_name(device), precision)
        self.hardware = {"device": [device_name(device)], "precision": [precision]}
        if job.features:
            cached = cache.FORMAT.read_json(job.features.output(results)).get("precision")
            if cached not in (None, precision.partition(",")[0]):
                self.hardware["precision"] = [f"{precision}, on features in {cached}"]
        self._spare, self.stops = spare_record(job, results), Stops(job, results)
        self._source = provenance(job)
        self.seconds, self._clock = {"training": 0.0, "evaluation": 0.0}, time.perf_counter()
        self.trained_parameters = 0
        """The most that one optimiser has stepped."""
        self._outcome: dict[str, Any] = {}
        self._tracker = Tracker(job, self.federation, self.evaluator, results, compute.track)

    def finish(self) -> None:
        first, rounds = self.resume()
        with self._tracker, register_optimizer_step_pre_hook(self._count_parameters):
            for task in self.tasks[first:]:
                self.learn(task, rounds if task.index == first else 0)
        if self._unseen:
            scored = retained(self._kind, self.federation, self.evaluator.about, self._unseen)
            self._outcome["unseen"] = scored
            self._spent("evaluation")

    def forfeit(self, reason: str) -> None:
        """End a trial that has diverged."""
        log.warning("%s: this trial is lost: %s", self.job.name, reason)
        self.evaluator.deal_among(range(self.job.partition.clients))
        self.evaluator.forfeit(self._scored)
        self._outcome["diverged"] = reason

    def learn(self, task: Task, rounds_done: int) -> None:
        """The rest of a task, and its scores."""
        federation, evaluator = self.federation, self.evaluator
        is_last = task is self.tasks[-1]
        stop = self.job.stop_after_round if is_last else None
        rounds = federation.method.rounds
        # Joint training learns one task, and is then scored as if after each of the stream's.
        exams = self._scored[task.index :] if is_last else [task]
        if self.scenario.joined.any():
            federation.order = np.flatnonzero(self.scenario.joined <= task.index).tolist()
            evaluator.deal_among(federation.order)

        def after_client(share: float) -> None:
            if not self.checkpointer.is_due():  # with many clients, gathering states takes time
                return
            self._spent("training")
            self.checkpointer.offer(self._checkpoint(task.index, rounds_done))
            if 0 < share < 1:
                text = f"{share:.0%} of round {rounds_done + 1} of {rounds}"
                self._report(task, rounds_done + share, text)

        def after_round(round_: int) -> None:
            nonlocal rounds_done
            rounds_done = round_ + 1
            evaluator.trace(task, partial(federation.preview, task), round_)
            self._spent("training")
            checkpoint = self._checkpoint(task.index, rounds_done)
            if rounds_done == stop:
                self.stops.save(checkpoint)
            self.checkpointer.offer(checkpoint)
            self._report(task, rounds_done, f"round {rounds_done} of {rounds}")
            self._track(self._tracker.after_round, task, round_, exams[-1])

        shards = federation.shards(task, self.images, self.owners)
        federation.learn(task, shards, after_round, rounds_done, stop, after_client)
        self._spent("training")
        for exam in exams:
            accuracy = evaluator.score(exam, federation.predictor, final=exam is self._scored[-1])
        self._spent("evaluation")
        if not is_last:  # the last downloads are in no checkpoint, and may be saved
            self.checkpointer.offer(self._checkpoint(task.index + 1, 0))
        elif self.job.stop_after_task and not stop:
            self.stops.save(self._checkpoint(task.index + 1, 0))
        self._report(task, (stop or rounds) + 1, f"accuracy {accuracy:.2f}%")
        self._track(self._tracker.after_task, task, accuracy)

    def resume(self) -> tuple[int, int]:
        """Take up the saved state, if any. Returns the task that is due, and its rounds done."""
        if (saved := self.stops.furthest(self.checkpointer.latest())) is None:
            return 0, 0
        facts = saved.facts
        self.federation.restore(saved.states, facts)
        self.evaluator.counts = Counts.read(facts["counts"])
        self.trained_parameters = facts.get("trained_parameters", 0)
        self.evaluator.arrays, self.seconds = saved.arrays, facts["seconds"]
        for name, earlier in facts["hardware"].items():
            self.hardware[name] = list(dict.fromkeys(earlier + self.hardware[name]))
        log.info("%s: resuming after %d tasks, %d rounds", self.job.name, saved.task, saved.rounds)
        return saved.task, saved.rounds

    def write(self, path: Path) -> None:
        store, federation = self.images.store, self.federation
        arrays = self.evaluator.arrays | self._holdings()
        FORMAT.write_arrays(path.with_name(ARRAYS), arrays)
        path.with_name(IMPORTED).unlink(missing_ok=True)
        record = Record(
            key=self.job.key,
            run=self.job.model_dump(mode="json"),
            data={
                **{name: store.manifest[name] for name in DATA_FACTS},
                "source": store.manifest.get("source"),
                "classes_seen": [len(task.seen) for task in self._scored],
                "personal": self.evaluator.personal,
                **self._outcome,
            },
            counts=self.evaluator.counts,
            arrays_sha256=sha256(path.with_name(ARRAYS)),
            exchanges=federation.log,
            memory={
                "added_bytes": federation.added_memory,
                "peak_bytes": federation.peak_memory,
                "stored_bytes": max(map(size, federation.clients)),
                "kind": "cuda allocator" if federation.device.type == "cuda" else "resident",
                "trained_parameters": self.trained_parameters,
            },
            seconds=self.seconds,
            environment={
                **{name: " then ".join(used) for name, used in self.hardware.items()},
                "python": platform.python_version(),
                "libraries": {name: version(name) for name in LIBRARIES},
                "source": self._source,
            },
        )
        record.write(self._spare)
        record.write(path)

    def _holdings(self) -> dict[str, np.ndarray]:
        """Training images by client and class, and under a schedule by step too."""
        store, split, steps = self.images.store, self.job.partition, self.scenario.steps
        trained, seen = ~store.is_test, list(self._scored[-1].seen)
        held = np.zeros((split.steps, split.clients, len(store.classes)), dtype=np.int32)
        when = 0 if steps is None else steps[trained]
        np.add.at(held, (when, self.owners[trained], store.labels[trained]), 1)
        arrays = {"partition": held.sum(axis=0, dtype=np.int32)[:, seen]}
        if steps is not None:
            arrays["schedule"] = held[: len(self.tasks), :, seen]
        return arrays

    def _checkpoint(self, task: int, rounds: int) -> Checkpoint:
        facts = self.federation.facts() | {
            "trained_parameters": self.trained_parameters,
            "counts": self.evaluator.counts.packed(),
            "seconds": dict(self.seconds),
            "hardware": self.hardware,
        }
        arrays = {n: v for n, v in self.evaluator.arrays.items() if not n.startswith("final/")}
        return Checkpoint(task, rounds, self.federation.states(), arrays, facts)

    def _count_parameters(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        stepped = sum(p.numel() for group in optimiser.param_groups for p in group["params"])
        self.trained_parameters = max(self.trained_parameters, stepped)

    def _track(self, event: Callable[..., None], *arguments: object) -> None:
        """Its time is not the run's."""
        started = time.perf_counter()
        event(*arguments)
        self._clock += time.perf_counter() - started

    def _spent(self, on: str) -> None:
        now = time.perf_counter()
        self.seconds[on] += now - self._clock
        self._clock = now

    def _report(self, task: Task, steps: float, text: str) -> None:
        """A task's steps are its rounds and its scoring."""
        rounds = self.federation.method.rounds
        before = task.index * (rounds + 1)
        in_all = (len(self.tasks) - 1) * (rounds + 1) + (self.job.stop_after_round or rounds) + 1
        done = (before + steps) / in_all
        place = f"task {task.index + 1} of {len(self.tasks)}"
        log.info("%s: %s, %s", self.job.name, place, text, extra={"done": done})
