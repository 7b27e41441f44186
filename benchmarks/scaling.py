"""One task of Fed-Duet with ten times the images, and with ten times the clients.

./run python benchmarks/scaling.py. Each case has a process of its own, and random weights.
"""

import argparse
import gc
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import open_clip
import torch

from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device, peak_memory
from fedduet.data.stream import Task
from fedduet.pipeline.cost.timed_run import TimedRun, random_images

CPU = torch.device("cpu")
CASES = ((160, 5), (1600, 5), (1600, 50))
"""Images and clients."""


def measure(architecture: str, count: int, clients: int) -> str:
    backbone = Backbone(open_clip.create_model(architecture), choose_device(), mixed_precision=True)
    task = Task(tuple(range(20)))
    with random_images(backbone, count, defaultdict(float)) as images:
        timed_run = TimedRun("fedduet", {"rounds": 2}, images, [task], clients)
        phases = timed_run.learn(task)
    rest = sum(phase["rest"] for phase in phases)
    row = (
        count,
        clients,
        sum(phase["steps"] + phase["passes"] for phase in phases),
        rest,
        sum(type(thing) is open_clip.CLIP for thing in gc.get_objects()),
        clients * timed_run.state_bytes()[1] / 2**20,
        max(entry["bytes_up"] for entry in timed_run.federation.log) / 2**20,
        # On a CPU the loop resets the host's peak as it goes, and keeps the largest.
        (timed_run.federation.peak_memory if backbone.device == CPU else peak_memory(CPU)) / 2**20,
    )
    return ",".join(str(round(value, 1)) for value in row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="ViT-S-32-alt")
    architecture = parser.parse_args().architecture
    print("images,clients,image_seconds,client_seconds,backbones,private_mib,uploads_mib,host_mib")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for case in CASES:
            print(pool.submit(measure, architecture, *case).result(), flush=True)


if __name__ == "__main__":
    main()
