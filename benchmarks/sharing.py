"""Training steps on a GPU, alone and with the card shared: python -m benchmarks.sharing.

Each run is a process of its own, as in the pipeline. It trains one client on ViT-B/16 with random
weights and images. The steps of its second task are timed.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from statistics import fmean
from threading import Barrier

import open_clip
import torch

from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device, device_name
from fedduet.core.memory import keep_freed_memory
from fedduet.data.stream import class_incremental
from fedduet.pipeline.cost import counts, estimate
from fedduet.pipeline.cost.timed_run import Seconds, TimedRun, random_images

METHODS = ("fedavg", "fed_cprompt", "powder", "pfedmoap", "fedduet")
CLASSES, ROUNDS = 10, 2
"""Two rounds reach both of Fed-Duet's stages."""


@cache
def backbone(architecture: str) -> Backbone:
    keep_freed_memory()  # as every job does
    torch.set_num_threads(2)
    return Backbone(open_clip.create_model(architecture), choose_device(), mixed_precision=True)


def step_seconds(architecture: str, method: str, steps: int, together: Barrier) -> float:
    """The mean over the second task's rounds, which all the runs begin together."""
    first, second = class_incremental(range(2 * CLASSES), 2)
    settings = {"rounds": ROUNDS, "batch_size": counts.BATCH}
    for batches in (1, steps):  # the short run shows the GPU every shape
        count = batches * counts.BATCH
        with random_images(backbone(architecture), count, Seconds(float)) as images:
            run = TimedRun(method, settings, images, [first, second], clients=1)
            run.learn(first)
            together.wait()
            *rounds, _ = run.learn(second)
    return fmean(seconds["steps"] for seconds in rounds) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="ViT-B-16-quickgelu")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--runs", type=int, default=estimate.MOST_SHARING, help="that share a card")
    parser.add_argument("--steps", type=int, default=20, help="in a round")
    options = parser.parse_args()
    print(f"{device_name(choose_device())}, torch {torch.__version__}")
    print("| Method | Step alone | For each call | Step when shared | Gain |")
    print("|---|--:|--:|--:|--:|")
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(options.runs, spawn) as pool:

        def timed(method: str, runs: int) -> float:
            arguments = options.architecture, method, options.steps, manager.Barrier(runs)
            started = [pool.submit(step_seconds, *arguments) for _ in range(runs)]
            return fmean(run.result() for run in started)

        for method in options.methods:
            shared, alone = timed(method, options.runs), timed(method, 1)
            calls = counts.cost(method, 1, CLASSES, 2 * CLASSES).step.calls
            print(
                f"| `{method}` | {1e3 * alone:.0f} ms | {1e6 * alone / calls:.0f} µs "
                f"| {1e3 * shared:.0f} ms | {options.runs * alone / shared:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
