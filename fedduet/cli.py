"""The `fedduet` command. Snakemake's rules call `build` and `render`."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from fedduet.config import read_yaml
from fedduet.console import logging_to
from fedduet.errors import UserError
from fedduet.files import write_text
from fedduet.forecast import Forecast
from fedduet.handover import read_order
from fedduet.job import Job
from fedduet.paper.measures import Results
from fedduet.paper.order import Order
from fedduet.plan import Plan
from fedduet.registry import declaration, method_names
from fedduet.repair import set_aside
from fedduet.spelling import method_name
from fedduet.status import describe
from fedduet.worker import compute_with, ensure_apart, local_threads, work


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        with logging_to(getattr(options, "log", None)):
            failed = _run(options)
    except OSError as error:  # of the log itself
        sys.exit(f"fedduet: {error}")
    if failed:
        sys.exit(1)


def _run(options: argparse.Namespace) -> bool:
    """Returns whether the command failed."""
    log = logging.getLogger("fedduet")
    try:
        options.command(options)
    except (UserError, OSError, KeyboardInterrupt) as error:
        log.error("fedduet: %s", str(error) or "interrupted.")
    except Exception:
        log.exception("fedduet: an unexpected error.")
    else:
        return False
    return True


def _methods(options: argparse.Namespace) -> None:
    for name in list(map(method_name, options.names)) or method_names():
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
    for order in orders:
        set_aside(order.jobs.values(), options.results)
        for job in order.jobs.values():
            ensure_apart(job, options.results, plan.config)
        order.publish()
        print(options.results / order.files[0])


def _jobs(plan: Plan, names: list[str]) -> list[Job]:
    return list(
        {key: job for name in names for key, job in Order(plan, name).jobs.items()}.values()
    )


def _status(options: argparse.Namespace) -> None:
    print(describe(_jobs(_plan(options), options.names), options.results))


def _forecast(options: argparse.Namespace) -> None:
    plan = _plan(options)
    forecast = Forecast(_jobs(plan, options.names), options.results)
    print(forecast.needs(), flush=True)
    if options.timing and forecast.runs:
        compute_with(plan.config.device, local_threads(plan.config), plan.config.compile)
        print(forecast.time())


def _report(options: argparse.Namespace) -> None:
    from fedduet.paper.report import write  # matplotlib is slow to import

    page, *_ = write(Order(_plan(options), "report"), Results(options.results, partial=True))
    write_text(path := options.results / "partial.html", page.decode())
    print(path)


def _build(options: argparse.Namespace) -> None:
    compute_with(options.device, options.threads, options.compile)
    work(options.job, options.results, options.log)


def _render(options: argparse.Namespace) -> None:
    read_order(options.order, options.results).publish()


def _target(text: str) -> str:
    """table1, or the path that Snakemake takes for it."""
    return "report" if text == "all" else Path(text).stem.lower()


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
    targets: dict[str, Any] = {"type": _target, "metavar": "TARGET", "help": "table1, figure2, ..."}
    make.add_argument("names", nargs="+", **targets)
    make.set_defaults(command=_make)

    status = commands.add_parser(
        "status", parents=[planned], help="finished, running, failed and pending runs; time left"
    )
    status.add_argument("names", nargs="*", default=["report"], **targets)
    status.set_defaults(command=_status)

    plan = commands.add_parser(
        "plan", parents=[planned], help="the runs, downloads, disk and time that targets still need"
    )
    plan.add_argument("names", nargs="*", default=["report"], **targets)
    plan.add_argument(
        "--no-timing", dest="timing", action="store_false", help="for a host without the device"
    )
    plan.set_defaults(command=_forecast)

    report = commands.add_parser(
        "report", parents=[planned], help="write partial.html from the runs that have finished"
    )
    report.set_defaults(command=_report)

    logged = argparse.ArgumentParser(add_help=False, parents=[results])
    logged.add_argument("--log", type=Path, metavar="FILE", help="also append the log to this file")

    build = commands.add_parser("build", parents=[logged], help="run one job whose inputs exist")
    build.add_argument("job", metavar="JSON", help="as `snakemake --printshellcmds` shows it")
    build.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    build.add_argument("--threads", type=int)
    build.add_argument("--compile", action="store_true", help="use torch.compile")
    build.set_defaults(command=_build)

    write = commands.add_parser("render", parents=[logged], help="write a planned table or figure")
    write.add_argument("order", type=Path, metavar="FILE", help="a file in results/store/orders")
    write.set_defaults(command=_render)
    return parser
