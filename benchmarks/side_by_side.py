"""Our Fed-Duet against a checkout of its authors' code, step by step, with random weights.

Each side trains one client and tests it in a process of its own, through its own training loop.
"""

import io
import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import MagicMock, patch

import numpy as np
import open_clip
import torch
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.authors import import_theirs
from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device, half_precision, peak_memory, reset_peak_memory
from fedduet.core.memory import keep_freed_memory
from fedduet.data.stream import Task
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.training import fit
from fedduet.methods.fedduet import client, released
from fedduet.methods.fedduet.settings import RELEASED
from fedduet.pipeline.cost.timed_run import Seconds, TimedRun, class_names, now, random_images

BATCH, CLASSES = 16, 20
STAGES = ("parametric step", "semantic step", "test batch")
CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda *shapes, **_: sdpa_flop_count(*shapes[:3])
    ),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4])
    ),
}
"""torch's counter has the formulas, but applies them to the GPU's kernels alone."""
T = TypeVar("T")


@dataclass
class Stage:
    operations: int = 0
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def watch(self, batches: Iterable[T]) -> Iterator[T]:
        """The work on the first batch is counted and warms up. That on the others is timed."""
        device, rest = choose_device(), iter(batches)
        with FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
            yield next(rest)
        self.operations = counter.get_total_flops()
        reset_peak_memory(device)
        for batch in rest:
            started = now()
            yield batch
            self.seconds.append(now() - started)
            self.peak_bytes = peak_memory(device)


def theirs(checkout: Path, architecture: str, steps: int) -> list[Stage]:
    """Their images come decoded and resized, and one model serves as client's and server's."""
    code, device = import_theirs(checkout), choose_device()
    config = SimpleNamespace(
        **{"lr": 3e-4, "num_experts": 8, "top_k": 2, "client_epochs": 1, "device": device},
        **{"com": 2, "batch_size": BATCH, "num_clients": 1, "init_pool_by_kmeans": False},
    )
    clip = open_clip.create_model(architecture)
    images = torch.randn(BATCH, 3, *clip.visual.image_size)
    model = import_module("clip.model").build_model(clip.state_dict(), cfg=config).to(device)
    del clip
    batch, data = (images, torch.arange(BATCH), torch.zeros(BATCH)), MagicMock()
    data.__getitem__.return_value = TensorDataset(*batch)
    code.sample_iid = lambda *_: {0: range(BATCH)}
    stages = [Stage() for _ in STAGES]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        trainer = code.FedDuetTrainer(config, model, model, data, None, 0, class_names(CLASSES))
        model = trainer.client_model.to(device)
        model.set_global_experts([p.to(device) for p in trainer.prompt_pool.prompts[:8]])
        for trainer.current_round, stage in enumerate(stages[:2]):
            loader, watched = MagicMock(), stage.watch([batch] * steps)
            loader.__len__.return_value = steps
            loader.__iter__.side_effect = [iter([[part[:1] for part in batch]]), watched]
            trainer._train_client(0, loader, [0])  # its first pass is for the summary
            next(watched, None)
    with torch.no_grad():
        for pixels in stages[2].watch([images] * steps):
            model.eval()(pixels.to(device))
    return stages


def ours(settings: dict[str, Any], architecture: str, steps: int) -> list[Stage]:
    keep_freed_memory()  # as every job does
    backbone = Backbone(open_clip.create_model(architecture), choose_device(), mixed_precision=True)
    stages = [Stage() for _ in STAGES]
    rounds = iter(stages)

    def watched_fit(
        parameters: Any, losses: Any, shard: Examples, *rest: Any, **more: Any
    ) -> float:
        with patch.object(shard, "batches", partial(watched, shard.batches)):
            return fit(parameters, losses, shard, *rest, **more)

    def watched(batches: Any, *arguments: Any) -> Iterator[Batch]:
        return next(rounds).watch(batches(*arguments))

    task, rows = Task(tuple(range(CLASSES))), np.arange(steps * BATCH)
    settings = settings | {"rounds": 2, "batch_size": BATCH}
    with (
        random_images(backbone, len(rows), Seconds(float)) as images,
        patch.object(client, "fit", watched_fit),
        patch.object(released, "fit", watched_fit),
    ):
        federation = TimedRun("fedduet", settings, images, [task], clients=1).federation
        crop = federation.schedule.random_crop
        federation.learn(task, [Examples(images, rows, rows % CLASSES, crop)])
        predict = federation.predictor(0, task.classes)
        for batch in stages[2].watch(Examples(images, rows).batches(BATCH)):
            predict(batch)
    return stages


def peak_rate(precision: torch.dtype) -> float:
    """Operations a second, in the best of ten large matrix products."""
    device = choose_device()
    size = 2048 if device.type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, device=device).to(precision)
    times = [now()]
    for _ in range(10):
        torch.mm(a, b, out=out)
        times.append(now())
    return 2 * size**3 / float(np.diff(times).min())


def compare(checkout: Path, architecture: str, repeats: int) -> Iterator[list[str]]:
    """A table, with its header first."""
    calls: dict[str, tuple[Any, Any]] = {
        "authors": (theirs, checkout),
        "fedduet": (ours, {}),
        "fedduet:released": (ours, RELEASED),
    }
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        sides = {
            name: pool.submit(side, given, architecture, repeats + 1).result()
            for name, (side, given) in calls.items()
        }
    peak = peak_rate(half_precision(choose_device()))
    yield ["case", "code", "value", "unit", "ratio", "GFLOP", "share of peak"]
    for number, case in enumerate(STAGES):
        reference = median(sides["authors"][number].seconds)
        for name, stages in sides.items():
            seconds, operations = median(stages[number].seconds), stages[number].operations
            counted = f"{operations / 1e9:.0f}", f"{operations / seconds / peak:.0%}"
            yield [case, name, f"{seconds:.3g}", "s", f"{reference / seconds:.2f}", *counted]
    for name, (parametric, *_) in sides.items():
        ratio = sides["authors"][0].peak_bytes / parametric.peak_bytes
        yield [
            "peak memory",
            name,
            f"{parametric.peak_bytes / 2**20:.0f}",
            "MiB",
            f"{ratio:.2f}",
            "",
            "",
        ]
    yield ["matrix product", "torch", f"{peak / 1e9:.1f}", "GFLOP/s", "", "", "100%"]
