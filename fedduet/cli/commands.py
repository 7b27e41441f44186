"""What each `fedduet` command does."""

import gc
import io
import json
import subprocess
import sys
from argparse import Namespace
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from fedduet import api
from fedduet.check.stored import store_reference
from fedduet.cli import clean as cleaning
from fedduet.cli.console import log_file, report_error
from fedduet.cli.init import lay_out
from fedduet.config import load_config, own_method_files
from fedduet.config.spelling import method_name
from fedduet.config.yaml_files import TextLoader, layered, merged
from fedduet.core.compute import Compute
from fedduet.core.errors import UserError
from fedduet.core.files import write_text
from fedduet.core.job import Job
from fedduet.data.own import Dataset
from fedduet.data.store import Store
from fedduet.federation.record import IMPORTED, stop_of
from fedduet.paper.csv_files import as_csv
from fedduet.paper.due import announce
from fedduet.paper.measures import Results
from fedduet.paper.output import WHOLE, Output, checked_plan
from fedduet.paper.request import read_request
from fedduet.paper.trials import TUNED
from fedduet.pipeline import gpus
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.cost.forecast import Forecast
from fedduet.pipeline.job_files import read_job
from fedduet.pipeline.plan import Plan
from fedduet.pipeline.status import describe, failures
from fedduet.pipeline.worker import work
from fedduet.plugins.registry import Methods
from fedduet.runs import bundle
from fedduet.runs.damage import set_aside
from fedduet.runs.repeats import explain

DIFFERENT = 3
"""The exit code of a verification that finds a difference. An error has 1, and bad usage 2."""


def methods(options: Namespace) -> None:
    known = _methods(options)
    for name in [method_name(text, known) for text in options.names] or known.names:
        found = known.declaration(name)
        variants = "".join(f", variant {name}:{variant}" for variant in found.about.variants)
        print(f"{name}:  # {found.about.label}{variants}")
        for key, value in found.settings().model_dump(mode="json").items():
            print(f"  {key}: {json.dumps(value)}")


def make(options: Namespace) -> None:
    _make(_plan(options), options.names)


def _make(plan: Plan, names: list[str]) -> None:
    outputs = [Output(plan, name) for name in names]
    results, failed = plan.results, dict[str, Job]()

    def is_built(job: Job) -> bool:
        """Build what is missing. A finished job needs none of its inputs, such as an archive."""
        if job.output(results).exists():
            return True
        if job.key in failed or not all(map(is_built, job.inputs())):
            return False
        if not _succeeds(job, plan):
            failed[job.key] = job
        return job.key not in failed

    for output in outputs:
        set_aside(output.jobs.values(), results)
        announce(output)
        built = [is_built(job) for job in output.jobs.values()]
        if all(built):
            output.publish()
            print(results / output.files[0])
    if failed:
        summary = f"{len(failed)} of the jobs failed; the others have finished."
        raise UserError("\n".join([summary, *failures(failed.values(), results)]))


def _succeeds(job: Job, plan: Plan) -> bool:
    log = plan.results / "logs" / type(job).__name__.lower() / f"{job.key}.log"
    with log_file(log):
        try:
            store_reference(job, plan.results)
            work(
                job, plan.results, plan.config.compute(), log, runs_per_gpu=plan.config.runs_per_gpu
            )
        except Exception as error:
            report_error(error)
    gc.collect()  # so that the next job does not start with this one's model in memory
    gc.freeze()  # so that no later collection scans torch's own objects again
    return job.output(plan.results).exists()


def tune(options: Namespace) -> None:
    chosen = {"methods": options.names or None, "trials": options.trials}
    tuning = {name: value for name, value in chosen.items() if value is not None}
    plan = _plan(options, tuning=tuning)
    _make(plan, [TUNED])
    print((options.results / "tuned.yaml").read_text("utf-8"), end="")


def runs(options: Namespace) -> None:
    from fedduet.cli.runs import listing  # pandas is slow to import

    sys.stdout.buffer.write(listing(options.results, options.filters, options.columns, options.csv))


def doctor(options: Namespace) -> None:
    from fedduet.cli.doctor import examine  # imports torch

    examine(_plan(options), options.profile)


def data(options: Namespace) -> None:
    from fedduet.cli.data import summary, write_contact_sheet  # matplotlib is slow to import

    path, given = options.path.expanduser(), _config(options)
    config = load_config(given | {"datasets": None})
    print(summary(Dataset(path, config.options_for(path)), config.template or ["a photo of a {}."]))
    with redirect_stderr(io.StringIO()):  # its notes have just been printed
        planned = Plan(given | {"datasets": [path.absolute()]}, options.results)
    name = planned.listed_datasets[0]
    images = ensure(planned.data(name), options.results)
    sheet = options.results / "data" / f"{name}.png"
    write_contact_sheet(Store(images), sheet)
    print(f"\nA contact sheet of the prepared images: {sheet}")


def status(options: Namespace) -> None:
    planned = _plan(options)
    on_gpu = planned.config.device != "cpu"
    print(describe(_jobs(planned, options.names), options.results, on_gpu))


def plan(options: Namespace) -> None:
    planned = _plan(options)
    config = planned.config
    jobs = _jobs(planned, options.names)
    ahead = Forecast(jobs, options.results)
    print(*explain(jobs, options.results), ahead.needs(), sep="\n", flush=True)
    if not ahead.runs:
        return
    if options.timing and (config.device != "cuda" or gpus.visible()):
        print(ahead.time(config.compute()))
    elif config.device != "cpu":
        print(ahead.estimated_time(config.runs_per_gpu))


def report(options: Namespace) -> None:
    from fedduet.paper.bundled import on_the_papers_grid  # pandas is slow to import
    from fedduet.paper.report import write

    if options.bundle:
        folder = options.bundle.expanduser()
        (request, results), records = on_the_papers_grid(folder), list(folder.glob(bundle.RUNS))
        path = options.results / "bundles" / f"{folder.resolve().name}.html"
    else:
        request = Output(_plan(options), "report").request
        results, path = Results(options.results, partial=True), options.results / "partial.html"
        found = options.results.glob(bundle.RUNS)
        records = [record for record in found if record.with_name(IMPORTED).exists()]
    page, *_ = write(request, results, records)
    write_text(path, page.decode())
    print(path)


def verify(options: Namespace) -> None:
    from fedduet.check import verify as verifying

    folders = (
        [options.bundle.expanduser()] if options.bundle else [options.results, Path("measured")]
    )
    stored = verifying.find(options.key, folders)
    # The record has the run's settings, so the preset only says where it is computed.
    keys = {name: value for name, value in _config(options).items() if name in verifying.KEYS}
    planned = Plan({"preset": "paper", "device": "auto"} | keys, options.results)
    verification = verifying.Verification(stored, planned, options.task, options.round)
    verification.share_downloads()
    print(verification.cost(), flush=True)
    if not options.dry_run:
        compared = verification.compare()
        print(verifying.as_text(compared), flush=True)
        if not all(value.agrees for value in compared):
            sys.exit(DIFFERENT)


def export(options: Namespace) -> None:
    planned = _plan(options)
    jobs = _jobs(planned, options.names)
    embedded = Output(planned, "figure6").jobs if {"figure6", *WHOLE} & set(options.names) else ()
    new, present, unfinished = bundle.export(
        jobs, options.results, options.to.expanduser(), embedded
    )
    print(f"{options.to}: {new} runs added, {present} there already, {unfinished} not finished.")


def import_(options: Namespace) -> None:
    known = _methods(options)
    folder = options.bundle.expanduser()
    new, present, _ = bundle.take_in(folder, options.results)
    print(f"{options.results}: {new} runs imported, {present} there already.")
    if other := len(bundle.outdated(folder, known)):
        print(f"{other} of them came from code that is not here, so no table will use them.")


def clean(options: Namespace) -> None:
    cleaning.clean(_plan(options), options.remove, options.runs)


def keep(options: Namespace) -> None:
    from fedduet.check import keep as keeping  # imports torch

    if options.check:
        keeping.check()
    else:
        keeping.keep(_methods(options), options.results, options.accept_changes, options.trust)


def build(options: Namespace) -> None:
    compute = Compute(options.device, options.threads, options.compile, track=tuple(options.track))
    job = read_job(options.job)
    store_reference(job, options.results)
    work(job, options.results, compute, options.log, options.requeue, options.runs_per_gpu)


def render(options: Namespace) -> None:
    read_request(options.request).publish(options.results)


def train(options: Namespace) -> None:
    chosen = options.method, options.dataset, options.partition, options.tasks, options.seed
    result = api.train(*chosen, save=options.save, config=_config(options), results=options.results)
    stop = stop_of(result.record.run)
    note = f" (stopped after {stop}, so not a whole run's)" if stop else ""
    print(f"Avg {result.avg_acc:.2f}, Last {result.last_acc:.2f}{note}")
    print(result.path, *result.models, sep="\n")


def predict(options: Namespace) -> None:
    model = api.load_model(options.model, own_method_files(_config(options)))
    sys.stdout.buffer.write(as_csv(("path", "label", "probability"), model.predict(options.images)))


def check(options: Namespace) -> None:
    known = Methods([options.file])
    known.declaration(*known.files)
    if not find_spec("pytest"):
        raise UserError("the suite needs pytest: pip install pytest")
    suite = ["--pyargs", "fedduet.check.suite", "-p", "fedduet.check.plugin", "--noconftest"]
    chosen = [f"--method={options.file}", f"--public={options.public}"]
    chosen.append(f"--learn-with={json.dumps(dict(map(_assignment, options.learn_with)))}")
    quiet = ["-q", "--tb=short", "--assert=plain", "-pno:cacheprovider", "--override-ini=addopts="]
    if subprocess.call([sys.executable, "-m", "pytest", *suite, *chosen, *quiet]):
        raise UserError(f"{options.file} does not pass the suite.")


def init(options: Namespace) -> None:
    folder = options.folder.expanduser()
    differing = {path.relative_to(folder).parts[0] for path in lay_out(folder)}
    if differing:
        names = ", ".join(sorted(differing))
        print(f"Files that were there already and differ stay as they are: see {names}.")
    print(f"In {options.folder}, try: snakemake --cores all results/table1.tex")


def _config(options: Namespace) -> dict[str, Any]:
    """As Snakemake layers it: ./config.yaml, then --configfile, then --config."""
    files = [Path("config.yaml")] if Path("config.yaml").exists() else []
    return layered(files + options.configfile, dict(map(_assignment, options.config)))


def _methods(options: Namespace) -> Methods:
    return Methods(own_method_files(_config(options)))


def _plan(options: Namespace, **keys: Any) -> Plan:
    plan = checked_plan(merged(_config(options), keys), options.results)
    print(plan.banner(), file=sys.stderr)
    return plan


def _jobs(plan: Plan, names: list[str]) -> list[Job]:
    return list(
        {key: job for name in names for key, job in Output(plan, name).jobs.items()}.values()
    )


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"--config takes KEY=VALUE, not {text!r}.")
    try:
        return key, yaml.load(value, TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"cannot read the value of {key}: {error}") from error
