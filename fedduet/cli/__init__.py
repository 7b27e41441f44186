"""Runs, checks and reports experiments in federated continual learning on CLIP."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from keyword import iskeyword
from pathlib import Path
from typing import Any

from fedduet.cli import commands
from fedduet.cli.console import logging_to, report_error
from fedduet.core.memory import collect_seldom

FOR_RULES = ("build", "render")
"""Snakemake calls these, so `--help` leaves them out."""


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    collect_seldom()
    try:
        with logging_to(getattr(options, "log", None)):
            failed = _run(options)
    except OSError as error:  # of the log itself
        sys.exit(f"fedduet: {error}")
    if failed:
        sys.exit(1)


def _run(options: argparse.Namespace) -> bool:
    """Returns whether the command failed."""
    try:
        options.command(options)
        print(end="", flush=True)
    except BrokenPipeError:  # as after `| head`; Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Exception, KeyboardInterrupt) as error:
        report_error(error)
    else:
        return False
    return True


def _target(text: str) -> str:
    """table1, or the path that Snakemake takes for it."""
    return "report" if text == "all" else Path(text).stem.lower()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fedduet", description=__doc__)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    results, configured, logged = (argparse.ArgumentParser(add_help=False) for _ in range(3))
    results.add_argument("--results", type=Path, default=Path("results"), metavar="FOLDER")
    configured.add_argument("--configfile", type=Path, action="append", default=[], metavar="FILE")
    assignments: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"}
    configured.add_argument("--config", default=[], **assignments)
    logged.add_argument("--log", type=Path, metavar="FILE", help="also append the log to this file")
    planned = results, configured
    targets: dict[str, Any] = {"type": _target, "metavar": "TARGET", "help": "table1, figure2, ..."}

    def command(name: str, purpose: str, *parents: argparse.ArgumentParser) -> Callable[..., Any]:
        listed: dict[str, Any] = {} if name in FOR_RULES else {"help": purpose}
        subparser = choices.add_parser(name, parents=parents, description=purpose, **listed)
        subparser.set_defaults(command=getattr(commands, f"{name}_" if iskeyword(name) else name))
        return subparser.add_argument

    add = command("init", "start a study in a folder")
    add("folder", type=Path, metavar="DIR")

    add = command("methods", "list methods with their default settings", configured)
    add("names", nargs="*", metavar="METHOD")

    add = command("data", "show how a dataset of your own is read, and a contact sheet", *planned)
    add("path", type=Path, metavar="PATH", help="a folder, or a file that lists images")

    add = command("plan", "the runs, downloads, disk and time that targets still need", *planned)
    add("names", nargs="*", default=["report"], **targets)
    add("--no-timing", dest="timing", action="store_false", help="estimate the time instead")

    add = command("make", "build targets, one job at a time, without Snakemake", *planned)
    add("names", nargs="+", **targets)

    add = command("tune", "give every method the same trials, and write tuned.yaml", *planned)
    add("names", nargs="*", metavar="METHOD")
    add("--trials", type=int, help="for each method")

    add = command("runs", "print the finished runs", results)
    add("filters", nargs="*", metavar="NAME=VALUE", help="a column or a setting; a,b means either")
    add("--columns", nargs="+", default=[], metavar="NAME", help="columns or settings to show")
    add("--csv", action="store_true", help="print CSV, by default with all the columns")

    add = command("doctor", "check this machine, every method, and the SLURM profile", *planned)
    add("--profile", type=Path, default=Path("workflow/profiles/slurm"), metavar="FOLDER")

    add = command("status", "finished, running, failed and pending runs; time left", *planned)
    add("names", nargs="*", default=["report"], **targets)

    add = command("report", "write one page on the finished runs, or on a bundle's", *planned)
    add("bundle", type=Path, nargs="?", metavar="BUNDLE", help="a folder such as measured")

    add = command("verify", "train a finished run again, and compare; 3 if they differ", *planned)
    add("key", metavar="KEY", help="as `fedduet runs` or the report gives it")
    add("--from", dest="bundle", type=Path, metavar="FOLDER", help="not results or measured")
    add("--stop-after-task", dest="task", type=int, metavar="N")
    add(
        "--stop-after-round", dest="round", type=int, metavar="N", help="of that task, or the first"
    )
    add("--dry-run", action="store_true", help="only say what it would cost")

    add = command("export", "add the finished runs of targets to a bundle", *planned)
    add("names", nargs="*", default=["report"], **targets)
    add("--to", type=Path, required=True, metavar="FOLDER", help="a bundle, or a new folder")

    add = command("import", "take in the runs of a bundle, and overwrite nothing", *planned)
    add("bundle", type=Path, metavar="FOLDER")

    add = command("clean", "list what no target of this configuration uses", *planned)
    add("--remove", action="store_true", help="remove it, apart from runs")
    add(
        "--runs",
        nargs="*",
        metavar="KEY",
        help="with --remove, these runs too; with no key, it asks",
    )

    add = command("keep", "keep results across an edit that changes none of them", *planned)
    add("--trust", nargs="+", default=[], metavar="METHOD", help="keep it without a reference")
    add("--accept-changes", action="store_true", help="list code that differs under a new identity")
    add("--check", action="store_true", help="test the package's ledger, and change nothing")

    add = command("train", "train and score one run", *planned)
    add("method", metavar="METHOD")
    add("--dataset", help="a name, a folder or a CSV file")
    add("--partition", help="iid, beta0.5, sites, ...")
    add("--tasks", type=int)
    add("--seed", type=int)
    add("--save", action="store_true", help="keep each client's final model")

    add = command("predict", "classify images with a saved model, and print CSV", configured)
    add("model", type=Path, metavar="MODEL", help="a file that `train --save` wrote")
    add("images", type=Path, nargs="+", metavar="IMAGE")

    add = command("check", "run the suite that every method passes on a file of your own")
    add("file", type=Path, metavar="FILE", help="or the folder of a package")
    add(
        "--public", default="", metavar="REGEX", help="entries of a client's state that may be sent"
    )
    add("--learn-with", default=[], help="settings for learning the small task", **assignments)

    add = command("build", "run one planned job", results, logged)
    add("job", type=Path, metavar="FILE", help="a file in .snakemake/fedduet/jobs")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=int)
    add("--runs-per-gpu", type=int, help="by default, from the card's memory and the run's need")
    add("--compile", action="store_true", help="use torch.compile")
    add("--track", action="append", default=[], choices=("tensorboard", "wandb"))
    add("--requeue", action="store_true", help="near SLURM's time limit, save and queue again")

    add = command("render", "write a planned table or figure", results, logged)
    add("request", type=Path, metavar="FILE", help="a file in results/store/requests")
    return parser
