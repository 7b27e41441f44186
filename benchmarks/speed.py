"""Our Fed-Duet and FedCLIP against others, at ViT-B/16 size with random weights.

./run python benchmarks/speed.py writes results/benchmark.csv, in seconds and MiB. Fed-Duet's rival
is the authors' code if `--authors` names a checkout of it, and otherwise that in plain.py.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import open_clip
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import plain, side_by_side
from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device, device_name, peak_memory, reset_peak_memory
from fedduet.core.files import write_text
from fedduet.core.source_code import ROOT
from fedduet.data.stream import Task
from fedduet.federation.examples import Images
from fedduet.methods.fedclip import contrastive
from fedduet.paper.csv_files import as_csv
from fedduet.pipeline.cost.timed_run import Seconds, TimedRun, random_images, timed

BATCH, CLIENTS, ROUNDS, DISPATCHED = 16, 5, 10, 8
FIRST_TASK = {20: (10_000, 2_000), 345: (33_525, 14_604)}
"""Training and test images, by classes: CIFAR-100 at T=5, and DomainNet's clipart."""
TEST_PASS = 2_000
"""A client's share of CIFAR-100's test images."""
STAGES = ("parametric", "semantic", "test")
Pair = tuple[Seconds, Seconds]
"""Plain and ours. Steps and passes are for one batch, and the rest for one client's round."""


class Bench:
    def __init__(self, images: Images, caching: Seconds) -> None:
        self.images, self.backbone, self.caching = images, images.backbone, caching
        self.steps = len(images.store) // BATCH

    def timed_run(self, method: str, classes: int, **settings: Any) -> tuple[TimedRun, Task]:
        task = Task(tuple(range(classes)))
        settings = {"rounds": 2, "batch_size": BATCH} | settings
        return TimedRun(method, settings, self.images, [task], clients=1), task

    def batches(self, classes: int) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.arange(len(self.images.store)).split(BATCH):
            pixels = plain.pixels(self.backbone, self.images.store, rows.tolist())
            yield pixels, (rows % classes).to(self.backbone.device)

    def plain_duet(self, classes: int, stages: tuple[str, ...] = STAGES) -> Seconds:
        timed_run, task = self.timed_run("fedduet", classes)
        client: Any = timed_run.federation.method
        duet, names = plain.PlainDuet(client), client.names(task.classes)
        seconds: Seconds = defaultdict(float)
        prompt = timed_run.federation.server["pool"][:1].to(self.backbone.device)
        client.model.eval()
        with timed(seconds, "dispatch"):  # all the prompts cost the same
            dispatched = duet.dispatched(names, prompt).repeat(DISPATCHED, 1, 1)
        # Its summaries and messages are taken to be free.
        seconds["round"] = seconds["dispatch"] = DISPATCHED * seconds["dispatch"]
        for stage in stages:
            parametric = stage == "parametric"
            optimiser = duet.stage(parametric)
            with timed(seconds, stage):
                for pixels, labels in self.batches(classes):
                    if stage == "test":
                        duet.predict(pixels, names, dispatched)
                        continue
                    duet.loss(pixels, labels, names, dispatched, parametric).backward()
                    torch.nn.utils.clip_grad_norm_(client.model.parameters(), 1)
                    optimiser.step()
                    optimiser.zero_grad()
            seconds[stage] /= self.steps
        return seconds

    def our_duet(self, classes: int, trained: bool = True) -> Seconds:
        timed_run, task = self.timed_run("fedduet", classes)
        seconds: Seconds = defaultdict(float)
        if trained:
            parametric, semantic, _ = timed_run.learn(task)
            seconds["parametric"] = parametric["steps"] / self.steps
            seconds["semantic"] = semantic["steps"] / self.steps
            seconds["fill"] = semantic["passes"] / self.steps
            seconds["round"] = (parametric["rest"] + semantic["rest"]) / 2
        else:
            timed_run.learn(task, rounds_done=2)
        tested = timed_run.test(task.classes)
        return seconds | {
            "dispatch": tested["predictor"],
            "test": tested["predictions"] / self.steps,
        }

    def fedclip(self, classes: int) -> Pair:
        timed_run, task = self.timed_run("fedclip", classes)
        method: Any = timed_run.federation.method
        optimiser = torch.optim.Adam(method.attention.parameters())
        theirs: Seconds = defaultdict(float)
        text = method.template(task.classes)
        with timed(theirs, "step"):
            for pixels, labels in self.batches(classes):
                image = self.backbone.model.encode_image(pixels)
                contrastive(
                    self.backbone.logits(method.attention(image) * image, text[labels])
                ).backward()
                optimiser.step()
                optimiser.zero_grad()
        theirs["step"] /= self.steps
        theirs["test"] = theirs["step"]  # the adapter's share of a step is negligible
        self.images.features("image")
        *_, last, _ = timed_run.learn(task)
        fill, step = self.caching["features"] / self.steps, last["steps"] / self.steps
        return theirs, defaultdict(float, fill=fill, step=step, round=last["rest"])


@contextmanager
def bench(architecture: str, steps: int) -> Iterator[Bench]:
    torch.manual_seed(0)
    backbone = Backbone(open_clip.create_model(architecture), choose_device(), mixed_precision=True)
    caching: Seconds = defaultdict(float)
    with random_images(backbone, steps * BATCH, caching) as images:
        yield Bench(images, caching)


def at_345_classes(at_20: Seconds, at_100: Seconds) -> Seconds:
    """A plain step would need over 20 GB there. Its work is linear in the classes."""
    factor = (345 - 20) / (100 - 20)
    return defaultdict(float, {n: s + factor * (at_100[n] - s) for n, s in at_20.items()})


def whole_task(times: Seconds, classes: int) -> float:
    train, test = (count / BATCH for count in FIRST_TASK[classes])
    steps = ROUNDS / 2 * (times["parametric"] + times["semantic"]) + times["fill"]
    return (
        train * steps
        + test * times["test"]
        + CLIENTS * (ROUNDS * times["round"] + times["dispatch"])
    )


def fedclip_task(times: Seconds) -> float:
    train, test = (count / BATCH for count in FIRST_TASK[20])
    rounds = ROUNDS * (train * times["step"] + CLIENTS * times["round"])
    return (train + test) * times["fill"] + rounds + test * times["test"]


def fedclip_rows(architecture: str, steps: int, repeats: int) -> Iterator[list[str]]:
    """In the columns of `side_by_side.compare`."""
    pairs = []
    for _ in range(repeats):
        with bench(architecture, steps) as side:
            pairs.append([fedclip_task(times) for times in side.fedclip(20)])
    theirs, ours = map(median, zip(*pairs, strict=True))
    for name, seconds in (("plain", theirs), ("fedclip", ours)):
        yield ["FedCLIP's task", name, f"{seconds:.0f}", "s", f"{theirs / seconds:.2f}", "", ""]


def memory(architecture: str, ours: bool) -> float:
    """MiB, in a new process. From the second step on, the optimiser's state counts too."""
    with bench(architecture, steps=2) as side:
        reset_peak_memory(side.backbone.device)
        if ours:
            timed_run, task = side.timed_run("fedduet", 20, rounds=1)
            timed_run.learn(task)
            return timed_run.federation.peak_memory / 2**20  # the loop resets the peak as it goes
        side.plain_duet(20, ("parametric",))
        return peak_memory(side.backbone.device) / 2**20


def dry_run() -> float:
    seconds: Seconds = defaultdict(float)
    with tempfile.TemporaryDirectory() as folder, timed(seconds, "all"):
        command = [sys.executable, "-m", "snakemake", "-n", f"--directory={folder}"]
        subprocess.run(
            [*command, "--config", "preset=paper"], cwd=ROOT, capture_output=True, check=True
        )
    return seconds["all"]


def measure(architecture: str, steps: int, repeats: int) -> dict[str, list[float]]:
    """Plain and ours for each case. Each is the median of its repeats."""
    rows = defaultdict(list)

    def add(case: str, pair: Pair, total: Callable[[Seconds], float]) -> None:
        rows[case].append([total(side) for side in pair])

    with bench(architecture, steps) as side:  # first calls load kernels and claim memory
        side.plain_duet(20, ("parametric",))
    for _ in range(repeats):
        with bench(architecture, steps) as side:
            small = side.plain_duet(20), side.our_duet(20)
            wide = side.plain_duet(100), side.our_duet(100, trained=False)
            large = at_345_classes(small[0], wide[0]), side.our_duet(345)
            fedclip = side.fedclip(20)
        add("parametric step, 20 classes", small, lambda s: s["parametric"])
        add("semantic step, features cached", small, lambda s: s["semantic"])
        add("test pass, 100 classes", wide, lambda s: s["dispatch"] + s["test"] * TEST_PASS / BATCH)
        add("whole task, 20 classes", small, lambda s: whole_task(s, 20))
        add("whole task, 345 classes", large, lambda s: whole_task(s, 345))
        add("FedCLIP, 10 rounds and its cache", fedclip, fedclip_task)
        for name, pair in (("20", small), ("100", wide), ("345", large), ("FedCLIP", fedclip)):
            shown = ({part: round(s, 3) for part, s in side.items() if s} for side in pair)
            print("{}: plain {}, ours {}".format(name, *shown), file=sys.stderr)
    return {case: list(map(median, zip(*side, strict=True))) for case, side in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="ViT-B-16-quickgelu")
    parser.add_argument("--steps", type=int, help="in a timing; by default 1, and 20 on a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--authors", type=Path, metavar="CHECKOUT", help="their code at 6f1f255")
    parser.add_argument("--output", type=Path, default=Path("results/benchmark.csv"))
    options, device = parser.parse_args(), choose_device()
    print(f"{device_name(device)}, {os.cpu_count()} cores, torch {torch.__version__}")
    steps = options.steps or (1 if device.type == "cpu" else 20)
    if options.authors:
        header, *lines = side_by_side.compare(
            options.authors, options.architecture, max(steps, options.repeats)
        )
        lines += fedclip_rows(options.architecture, steps, options.repeats)
        table = as_csv(header, lines).decode()
        write_text(options.output, table)
        print(table, end="")
        return

    # First, since a new process inherits its parent's peak. With this, glibc returns freed tensors
    # at once, and resident memory is that in use; otherwise it varies by a fifth from call to call.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        peaks = list(pool.map(memory, [options.architecture] * 2, (False, True)))
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
    cases = measure(options.architecture, steps, options.repeats)
    cases["peak memory of a parametric step"] = peaks

    rows = ([case, f"{a:.6g}", f"{b:.6g}", f"{a / b:.2f}"] for case, (a, b) in cases.items())
    table = as_csv(("case", "plain", "ours", "ratio"), rows).decode()
    write_text(options.output, table)
    print(f"{table}A dry run of the whole paper preset takes {dry_run():.1f} s.")


if __name__ == "__main__":
    main()
