"""The `fedduet` command. Snakemake's rules call `build` and `render`."""

import argparse
import gc
import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from fedduet.config import read_yaml
from fedduet.errors import UserError
from fedduet.files import write_text
from fedduet.handover import as_json, read_job, read_order
from fedduet.job import Job
from fedduet.paper.measures import Results
from fedduet.paper.order import Order
from fedduet.plan import Plan
from fedduet.registry import declaration, method_names


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    log = logging.getLogger("fedduet")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        options.command(options)
    except (UserError, OSError) as error:
        sys.exit(f"fedduet: {error}")


def _methods(options: argparse.Namespace) -> None:
    for name in options.names or method_names():
        found = declaration(name)
        variants = "".join(f", variant {name}:{variant}" for variant in found.about.variants)
        print(f"{name}:  # {found.about.label}{variants}")
        for key, value in found.settings().model_dump(mode="json").items():
            print(f"  {key}: {json.dumps(value)}")


def _plan(options: argparse.Namespace) -> Plan:
    """As Snakemake layers it: ./config.yaml, then --configfile, then --config."""
    files = [Path("config.yaml")] if Path("config.yaml").exists() else []
    layers = [*map(read_yaml, files + options.configfile), dict(map(_assignment, options.config))]
    plan = Plan(reduce(_merged, layers), options.results)
    print(plan.banner(), file=sys.stderr)
    return plan


def _merged(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: _merged(below.get(key), value) for key, value in above.items()}
    return above


def _make(options: argparse.Namespace) -> None:
    plan = _plan(options)
    orders = [Order(plan, name) for name in options.names]
    _use(plan.config.device, min(plan.config.threads, os.cpu_count() or 1))
    for order in orders:
        for job in order.jobs.values():
            _ensure(job, options.results)
        order.publish()
        print(options.results / order.files[0])


def _ensure(job: Job, results: Path) -> None:
    """Each job in a process of its own, so that no run's memory is counted in the next one's."""
    if not job.output(results).exists():
        for needed in job.inputs():
            _ensure(needed, results)
        command = [sys.executable, "-m", "fedduet", "build", as_json(job), f"--results={results}"]
        if status := subprocess.call(command):
            sys.exit(status)


def _report(options: argparse.Namespace) -> None:
    from fedduet.paper.report import write  # matplotlib is slow to import

    page, *_ = write(Order(_plan(options), "report"), Results(options.results, partial=True))
    write_text(path := options.results / "partial.html", page.decode())
    print(path)


def _build(options: argparse.Namespace) -> None:
    job = read_job(options.job)
    _use(options.device, options.threads)
    # Importing torch makes millions of lasting objects, which the collector would scan repeatedly.
    gc.set_threshold(200_000)
    job.build(options.results)
    gc.freeze()


def _render(options: argparse.Namespace) -> None:
    read_order(options.order, options.results).publish()


def _use(device: str, threads: int | None) -> None:
    """Through the environment, which torch reads when a job first imports it."""
    if device != "auto":
        os.environ["FEDDUET_DEVICE"] = device
    if threads:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"--config takes KEY=VALUE, not {text!r}.")
    try:
        return key, yaml.load(value, yaml.BaseLoader)  # strings, as Snakemake passes them
    except yaml.YAMLError as error:
        raise UserError(f"cannot read the value of {key}: {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fedduet", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    results = argparse.ArgumentParser(add_help=False)
    results.add_argument("--results", type=Path, default=Path("results"), metavar="FOLDER")

    methods = commands.add_parser("methods", help="list methods with their default settings")
    methods.add_argument("names", nargs="*", metavar="METHOD")
    methods.set_defaults(command=_methods)

    planned = argparse.ArgumentParser(add_help=False, parents=[results])
    planned.add_argument("--configfile", type=Path, action="append", default=[], metavar="FILE")
    planned.add_argument("--config", nargs="+", action="extend", default=[], metavar="KEY=VALUE")

    make = commands.add_parser(
        "make", parents=[planned], help="build targets, one job at a time, without Snakemake"
    )
    make.add_argument("names", nargs="+", metavar="TARGET", help="table1, figure2, report, ...")
    make.set_defaults(command=_make)

    report = commands.add_parser(
        "report", parents=[planned], help="write partial.html from the runs that have finished"
    )
    report.set_defaults(command=_report)

    build = commands.add_parser("build", parents=[results], help="run one job whose inputs exist")
    build.add_argument("job", metavar="JSON", help="as `snakemake --printshellcmds` shows it")
    build.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    build.add_argument("--threads", type=int)
    build.set_defaults(command=_build)

    write = commands.add_parser("render", parents=[results], help="write a planned table or figure")
    write.add_argument("order", type=Path, metavar="FILE", help="a file in results/store/orders")
    write.set_defaults(command=_render)
    return parser
