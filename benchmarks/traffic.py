"""Fed-Duet's traffic in Table 1 at T=10, without the training: python -m benchmarks.traffic.

Its messages depend on the architecture alone, and every task after the first sends the same. So one
client's bytes over two tasks on one random image give those of all clients and tasks.
"""

import open_clip

from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device
from fedduet.data.stream import class_incremental
from fedduet.pipeline.cost.timed_run import Seconds, TimedRun, random_images
from fedduet.pipeline.plan import Plan

TASKS = 10


def main() -> None:
    plan, tasks = Plan({"preset": "paper"}), class_incremental(range(4), 2)
    backbone = Backbone(open_clip.create_model("ViT-B-16-quickgelu"), choose_device())
    with random_images(backbone, 1, Seconds(float)) as images:
        run = TimedRun("fedduet", plan.settings("fedduet").model_dump(), images, tasks, clients=1)
        for task in tasks:
            run.learn(task)
    sent = [0, 0]
    for entry in run.federation.log:
        sent[entry["task"]] += entry["bytes_up"] + entry["bytes_down"]
    print(f"{plan.config.clients * (sent[0] + (TASKS - 1) * sent[1]) / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
