"""The body of a process that builds a run and signals itself part-way."""

import math
import os

import torch

from fedduet.backbone.clip import tokenizer
from fedduet.cli import main
from fedduet.pipeline.job_files import write_job
from fedduet.pipeline.plan import Plan
from fedduet.runs import checkpoint, train

# Slow steps, taken once for all the processes forked from this one.
tokenizer()
torch.optim.SGD([torch.zeros(1)])
Plan({}).run("fedduet", "digit_domains", "iid", 2, 0)


def build_and_signal(run, results, number=None, at=None, overhead=math.inf):
    """The signal comes when the clients of round `at` = (task, round) have all done their work."""
    torch.set_num_threads(1)
    checkpoint.OVERHEAD, exchange = overhead, train.Federation._exchange

    def signalling(self, kind, task, round_, *rest):
        yield from exchange(self, kind, task, round_, *rest)
        if (task.index, round_) == at:
            os.kill(os.getpid(), number)

    train.Federation._exchange = signalling
    job = write_job(run, results / "job.json")
    main(["build", str(job), f"--results={results}", "--device=cpu"])
