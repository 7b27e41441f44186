"""The file that asks for a table or figure. Snakemake renders an output if its request is newer."""

import json
import sys
from pathlib import Path

from fedduet.core.files import write_text
from fedduet.data.jobs import Data
from fedduet.paper.output import Output
from fedduet.pipeline.job_json import check_key, reading_json
from fedduet.pipeline.plan import Plan
from fedduet.runs.repair import damaged, set_aside
from fedduet.runs.repeats import explain


def request_file(output: Output, folder: Path | None = None) -> Path:
    """In a folder of its own, since Snakemake lists a folder once and misses later files."""
    folder = folder or output.plan.results / "store"
    return folder / "requests" / output.name / f"{output.key}.json"


def write_request(output: Output, scratch: Path | None = None) -> Path:
    """Write the file if the output is due. A dry run names a `scratch` folder, and then nothing
    changes among the results."""
    jobs, results = output.jobs.values(), output.plan.results
    if scratch:
        repaired = False
        for path in filter(None, (damaged(job, results) for job in jobs)):
            print(f"fedduet: {path} is damaged, so its job will run again.", file=sys.stderr)
    else:
        repaired = set_aside(jobs, results)
    announce(output)
    if not repaired and request_file(output).exists() and _is_current(output):
        return request_file(output)
    content = {"name": output.name, "key": output.key, "config": output.plan.given}
    write_text(path := request_file(output, scratch), json.dumps(content, default=str))
    return path


def _is_current(output: Output) -> bool:
    """Whether the output is there, and none of its runs has been removed or made anew since."""
    if not output.is_published():
        return False
    results = output.plan.results
    written = (results / output.files[0]).stat().st_mtime
    paths = (job.output(results) for job in output.jobs.values() if not isinstance(job, Data))
    return all(path.exists() and path.stat().st_mtime <= written for path in paths)


def read_request(path: Path, results: Path) -> Output:
    with reading_json():
        content = json.loads(path.read_bytes())
        name, key, config = content["name"], content["key"], content["config"]
    check_key(key, (output := Output(Plan(config, results), name)).key)
    return output


def announce(output: Output) -> None:
    """Say why its runs repeat, apart from those that were explained for another target."""
    jobs = [job for key, job in output.jobs.items() if key not in output.plan.announced]
    output.plan.announced.update(output.jobs)
    for line in explain(jobs, output.plan.results, output.plan.announced):
        print(f"fedduet: {line}", file=sys.stderr)
