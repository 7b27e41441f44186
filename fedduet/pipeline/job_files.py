"""A planned job as a file. Its reader refuses it if the code has changed meanwhile."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedduet.backbone.jobs import Anchors, DemoWeights, Features, Pruned, Student, Weights
from fedduet.core.errors import UserError
from fedduet.core.files import write_text
from fedduet.core.job import Job
from fedduet.data.jobs import Archive, Data, Partition, Sizes
from fedduet.evaluation.jobs import Inversion
from fedduet.plugins.own_methods import reread_user_code
from fedduet.runs.jobs import Run

JOBS = (
    Archive,
    Data,
    Sizes,
    Partition,
    Weights,
    DemoWeights,
    Pruned,
    Student,
    Features,
    Anchors,
    Run,
    Inversion,
)


def write_job(job: Job, path: Path) -> Path:
    content = {"kind": type(job).__name__, "key": job.key, "fields": job.model_dump(mode="json")}
    text = json.dumps(content, indent=1)
    if not path.exists() or path.read_text() != text:
        write_text(path, text)
    return path


def read_job(path: Path) -> Job:
    kinds: dict[str, type[Job]] = {kind.__name__: kind for kind in JOBS}
    with reading_json():
        content = json.loads(path.read_bytes())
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
