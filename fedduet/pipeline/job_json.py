"""Passing a job as JSON to another process, which refuses it if the code has changed meanwhile."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from fedduet.backbone.jobs import Anchors, DemoWeights, Features, Pruned, Weights
from fedduet.config import Config
from fedduet.core.errors import UserError
from fedduet.core.job import Job
from fedduet.data.jobs import Archive, Data, Partition
from fedduet.evaluation.jobs import Inversion
from fedduet.plugins.own_methods import reread_user_code
from fedduet.runs.jobs import Run

JOBS = (Archive, Data, Partition, Weights, DemoWeights, Pruned, Features, Anchors, Run, Inversion)


def as_json(job: Job) -> str:
    fields = job.model_dump(mode="json")
    return json.dumps({"kind": type(job).__name__, "key": job.key, "fields": fields})


def build_options(config: Config) -> list[str]:
    """The keys that say how to compute, and so are in no job."""
    tracked = (f"--track={name}" for name in config.track)
    return [f"--device={config.device}", *["--compile"] * config.compile, *tracked]


def read_job(text: str) -> Job:
    kinds: dict[str, type[Job]] = {kind.__name__: kind for kind in JOBS}
    with reading_json():
        content = json.loads(text)
        job = kinds[content["kind"]](**content["fields"])
        if isinstance(job, Run):
            job = job.replaced(user_code=reread_user_code(job.method, job.user_code))
        check_key(content["key"], job.key)
    return job


@contextmanager
def reading_json() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"this is not work that fedduet planned: {error!r}") from error


def check_key(planned: str, current: str) -> None:
    if planned != current:
        raise UserError(
            f"the code or an input has changed since this work was planned: its key was {planned}, "
            f"and is now {current}. Call again."
        )
