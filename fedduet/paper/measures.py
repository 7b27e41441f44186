"""The metrics by name, and the stored results that they read."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from math import nan
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fedduet.data import sizes
from fedduet.evaluation import jobs as inversion
from fedduet.evaluation import likenesses
from fedduet.evaluation.metrics import Accuracy, accuracy_by, recall, similarities
from fedduet.federation.record import ARRAYS, FORMAT, IMPORTED, Record
from fedduet.runs.jobs import Run


class Stored:
    """One job's output, read when it is first asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def record(self) -> Record:
        return Record.read(self.path)

    @cached_property
    def job(self) -> Run:
        return Run.from_record(self.record.run)

    @cached_property
    def accuracy(self) -> Accuracy:
        return Accuracy(self.record.counts, pooled=self.record.data["stream"] == "class")

    def array(self, name: str) -> np.ndarray:
        return FORMAT.read_arrays(self.path.with_name(ARRAYS), name)[name]

    def has_array(self, name: str) -> bool:
        return name in FORMAT.read_arrays(self.path.with_name(ARRAYS), prefix=name)

    @property
    def imported(self) -> bool:
        return self.path.with_name(IMPORTED).exists()

    def retrieval(self, name: str, at: Any) -> np.ndarray:
        return self.array(self._moment(at) + name)

    def similarities(self, at: Any) -> tuple[float, float]:
        arrays = FORMAT.read_arrays(self.path.with_name(ARRAYS), prefix=self._moment(at))
        return similarities({name.rpartition("/")[2]: array for name, array in arrays.items()})

    def _moment(self, at: Any) -> str:
        """`at` is a task's number, `round/N`, or None for the last task."""
        task = len(self.accuracy.steps) - 1 if at is None else at
        return f"{at}/" if isinstance(at, str) else f"task/{task}/"

    @cached_property
    def attacks(self) -> dict[str, np.ndarray]:
        """An inversion's pictures, and their scores."""
        return likenesses.scored(inversion.FORMAT.read_arrays(self.path))

    def scores(self, at: Sequence[int], metric: str) -> np.ndarray:
        """Of the picture at (attack, step, batch size), against each image of its batch."""
        attack, step, batch = at
        return self.attacks[metric][attack, step, :batch]

    def gain(self, at: Sequence[int]) -> float:
        attack, step, _ = at
        strangers = self.attacks["strangers_over_grey"][attack, step]
        return likenesses.gain(self.scores(at, "over_grey"), strangers)

    def sizes(self, part: int | None) -> dict[str, Any]:
        manifest = sizes.FORMAT.read_json(self.path)
        return manifest if part is None else manifest["parts"][part]


class Results:
    """A results folder. Unless it is read as `partial`, a missing output is an error."""

    def __init__(self, folder: Path, partial: bool = False) -> None:
        self.partial = partial
        self.read = cache(lambda path: Stored(folder / path))
        # Each file is looked for once, since runs may finish meanwhile.
        self.has = cache(lambda path: not partial or (folder / path).exists())

    def runs(self, paths: Iterable[str]) -> list[Stored]:
        """The finished runs among these outputs."""
        return [self.read(path) for path in paths if path.startswith("runs/") and self.has(path)]


class Metric(NamedTuple):
    label: str
    read: Callable[[Stored, Any], float]
    better: int = 1
    """1 if more is better, −1 if less is."""
    decimals: int = 2
    group: str = ""


def _recall(ranks: str, k: int, group: str) -> Metric:
    return Metric(f"R@{k}", lambda run, at: recall(run.retrieval(ranks, at), k), group=group)


def _size(label: str, *names: str) -> Metric:
    return Metric(label, lambda data, at: sum(data.sizes(at)[name] for name in names), decimals=0)


def _traffic(run: Stored, _: None) -> float:
    return sum(entry["bytes_up"] + entry["bytes_down"] for entry in run.record.exchanges) / 1e6


def _retained(run: Stored, _: None) -> float:
    unseen = run.record.data.get("unseen")
    return 100 * unseen["correct"] / unseen["total"] if unseen else nan


def _memory(run: Stored, _: None) -> float:
    return run.record.memory.get("added_bytes", run.record.memory["peak_bytes"]) / 2**20


def _stored(run: Stored, _: None) -> float:
    return run.record.memory.get("stored_bytes", nan) / 1e6


def _worst_client(run: Stored, _: None) -> float:
    return float(np.nanmin(accuracy_by(run.record.counts, "client")[-1]))


METRICS = {
    "avg_acc": Metric("Avg", lambda run, _: fmean(run.accuracy.steps)),
    "last_acc": Metric("Last", lambda run, _: run.accuracy.steps[-1]),
    "step_acc": Metric("Accuracy", lambda run, task: run.accuracy.steps[task]),
    "acc": Metric("Accuracy", lambda run, task: run.accuracy.steps[task]),  # Table 8's name for it
    "final_acc": Metric("Accuracy", lambda run, task: run.accuracy.matrix[-1][task]),
    "forgetting": Metric("Forgetting", lambda run, _: run.accuracy.forgetting, better=-1),
    "backward_transfer": Metric("BWT", lambda run, _: run.accuracy.backward_transfer),
    "worst_client": Metric("Worst client", _worst_client),
    "stability": Metric("Stability", lambda run, _: run.accuracy.stability),
    "plasticity": Metric("Plasticity", lambda run, _: run.accuracy.plasticity),
    "utility": Metric("Utility", lambda run, zeta: run.accuracy.utility(zeta)),
    "retained_acc": Metric("Retained", _retained),
    "traffic_mb": Metric("Traffic (MB)", _traffic, better=-1),
    "stored_mb": Metric("Stored (MB)", _stored, better=-1),
    "memory_mib": Metric("Memory (MiB)", _memory, better=-1),
    **{f"i2t_r{k}": _recall("image_to_text", k, "Image to text") for k in (1, 5, 10)},
    **{f"t2i_r{k}": _recall("text_to_image", k, "Text to image") for k in (1, 5, 10)},
    "alignment": Metric(
        "Alignment", lambda run, at: float(np.subtract(*run.similarities(at))), decimals=4
    ),
    "positive_sim": Metric("Matched", lambda run, at: run.similarities(at)[0], decimals=4),
    "negative_sim": Metric("Others", lambda run, at: run.similarities(at)[1], decimals=4),
    "psnr": Metric("PSNR", lambda job, at: float(job.scores(at, "psnr").max())),
    "ssim": Metric("SSIM", lambda job, at: float(job.scores(at, "ssim").max()), decimals=3),
    "psnr_gain": Metric("Gain", lambda job, at: job.gain(at)),
    "n_classes": _size("Classes", "n_classes"),
    "n_train": _size("Train", "n_train"),
    "n_test": _size("Test", "n_test"),
    "n_total": _size("Total", "n_train", "n_test"),
}
