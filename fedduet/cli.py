"""The `fedduet` command. Snakemake's rules call `build` and `render`."""

import argparse
import gc
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from fedduet.config import read_yaml
from fedduet.errors import UserError
from fedduet.handover import read_job, read_order
from fedduet.paper.order import plan_table
from fedduet.paper.render import render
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


def _table(options: argparse.Namespace) -> None:
    given = read_yaml(options.configfile) if options.configfile else {}
    plan = Plan(given | dict(map(_assignment, options.config)), options.results)
    print(plan.banner(), file=sys.stderr)
    order, runs = plan_table(plan, options.name)
    _use(plan.config.device, min(plan.config.threads, os.cpu_count() or 1))
    for run in runs:
        run.ensure(options.results)
    render(order, options.results)
    print(order.outputs(options.results)[-1])


def _build(options: argparse.Namespace) -> None:
    job = read_job(options.job)
    _use(options.device, options.threads)
    # Importing torch makes millions of lasting objects, which the collector would scan repeatedly.
    gc.set_threshold(200_000)
    job.build(options.results)
    gc.freeze()


def _render(options: argparse.Namespace) -> None:
    render(read_order(options.order), options.results)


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

    table = commands.add_parser(
        "table", parents=[results], help="build a table and its runs in turn, without Snakemake"
    )
    table.add_argument("name", metavar="TABLE", help="table1 or table16")
    table.add_argument("--configfile", type=Path, metavar="FILE")
    table.add_argument("--config", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    table.set_defaults(command=_table)

    build = commands.add_parser("build", parents=[results], help="run one job whose inputs exist")
    build.add_argument("job", metavar="JSON", help="as `snakemake --printshellcmds` shows it")
    build.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    build.add_argument("--threads", type=int)
    build.set_defaults(command=_build)

    write = commands.add_parser("render", parents=[results], help="write a table from its records")
    write.add_argument("order", type=Path, metavar="FILE", help="a file in results/store/tables")
    write.set_defaults(command=_render)
    return parser
