"""What each `fedduet` command does."""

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
from fedduet.cli import clean as cleaning
from fedduet.cli.init import lay_out
from fedduet.config import load_config, own_method_files
from fedduet.config.spelling import method_name
from fedduet.config.yaml_files import layered, merged, refuse_repeated_keys
from fedduet.core.compute import Compute
from fedduet.core.errors import UserError
from fedduet.core.files import write_text
from fedduet.core.job import Job
from fedduet.data.own import Dataset
from fedduet.data.store import Store
from fedduet.keep import command
from fedduet.paper.cells import as_csv
from fedduet.paper.measures import Results
from fedduet.paper.output import WHOLE, Output, checked_plan
from fedduet.paper.request import announce, read_request
from fedduet.paper.trials import TUNED
from fedduet.pipeline.cost.forecast import Forecast
from fedduet.pipeline.forking import forking
from fedduet.pipeline.plan import Plan
from fedduet.pipeline.status import describe, failures
from fedduet.pipeline.worker import ensure_apart, local_threads, work
from fedduet.plugins.registry import Methods
from fedduet.runs import bundle
from fedduet.runs.record import stop_of
from fedduet.runs.repair import ensure, set_aside
from fedduet.runs.repeats import explain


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
    failed: set[str] = set()
    with forking(local_threads(plan.config)) as call:
        for output in outputs:
            set_aside(jobs := output.jobs.values(), plan.results)
            announce(output)
            built = [ensure_apart(job, plan.results, plan.config, failed, call) for job in jobs]
            if all(built):
                output.publish()
                print(plan.results / output.files[0])
    if failed:
        lines = failures((plan.jobs[key] for key in sorted(failed)), plan.results)
        raise UserError(
            "\n".join([f"{len(failed)} jobs failed; the others have finished.", *lines])
        )


def tune(options: Namespace) -> None:
    chosen = {"methods": options.names or None, "trials": options.trials}
    tuning = {name: value for name, value in chosen.items() if value is not None}
    plan = _plan(options, tuning=tuning)
    if TUNED in plan.config.experiments:
        raise UserError(f"experiments.{TUNED} has the name of tuning's output. Rename it.")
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
    print(summary(Dataset(path, config.reading(path)), config.template or ["a photo of a {}."]))
    with redirect_stderr(io.StringIO()):  # its notes have just been printed
        planned = Plan(given | {"datasets": [path.absolute()]}, options.results)
    images = ensure(planned.data(name := planned.listed_datasets[0]), options.results)
    write_contact_sheet(Store(images), sheet := options.results / "data" / f"{name}.png")
    print(f"\nA contact sheet of the prepared images: {sheet}")


def status(options: Namespace) -> None:
    print(describe(_jobs(_plan(options), options.names), options.results))


def plan(options: Namespace) -> None:
    config = (planned := _plan(options)).config
    ahead = Forecast(jobs := _jobs(planned, options.names), options.results)
    print(*explain(jobs, options.results), ahead.needs(), sep="\n", flush=True)
    if options.timing and ahead.runs:
        print(ahead.time(config.compute()))


def report(options: Namespace) -> None:
    from fedduet.paper.report import write  # matplotlib is slow to import

    page, *_ = write(Output(_plan(options), "report"), Results(options.results, partial=True))
    write_text(path := options.results / "partial.html", page.decode())
    print(path)


def export(options: Namespace) -> None:
    jobs = _jobs(planned := _plan(options), options.names)
    embedded = Output(planned, "figure6").jobs if {"figure6", *WHOLE} & set(options.names) else ()
    new, present, unfinished = bundle.export(
        jobs, options.results, options.to.expanduser(), embedded
    )
    print(f"{options.to}: {new} runs added, {present} there already, {unfinished} not finished.")


def import_(options: Namespace) -> None:
    known = _methods(options)
    new, present, _ = bundle.take_in(folder := options.bundle.expanduser(), options.results)
    print(f"{options.results}: {new} runs imported, {present} there already.")
    if other := len(bundle.outdated(folder, known)):
        print(f"{other} of them came from code that is not here, so no table will use them.")


def clean(options: Namespace) -> None:
    cleaning.clean(_plan(options), options.remove, options.runs)


def keep(options: Namespace) -> None:
    if options.check:
        command.check()
    else:
        command.keep(_methods(options), options.results, options.since, options.accept_changes)


def build(options: Namespace) -> None:
    compute = Compute(options.device, options.threads, options.compile, track=tuple(options.track))
    work(options.job, options.results, options.log, compute, options.requeue)


def render(options: Namespace) -> None:
    read_request(options.request, options.results).publish()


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
    suite = [
        "--pyargs",
        "fedduet.check.suite",
        "-p",
        "fedduet.check.plugin",
        "--noconftest",
    ]
    chosen = [f"--method={options.file}", f"--public={options.public}"]
    chosen.append(f"--learn-with={json.dumps(dict(map(_assignment, options.learn_with)))}")
    quiet = [
        "-q",
        "--tb=short",
        "--assert=plain",
        "-p",
        "no:cacheprovider",
        "--override-ini=addopts=",
    ]
    if subprocess.call([sys.executable, "-m", "pytest", *suite, *chosen, *quiet]):
        raise UserError(f"{options.file} does not pass the suite.")


def init(options: Namespace) -> None:
    lay_out(options.folder.expanduser())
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
        refuse_repeated_keys(value, f"--config {key}")
        return key, yaml.load(value, yaml.BaseLoader)  # strings, as Snakemake passes them
    except yaml.YAMLError as error:
        raise UserError(f"cannot read the value of {key}: {error}") from error
