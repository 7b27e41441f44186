"""One output: the tables and figures in it, planned under one configuration."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from fedduet.core.errors import UserError, unknown
from fedduet.core.files import atomic
from fedduet.core.job import Job
from fedduet.core.source_code import fingerprint
from fedduet.paper import trials
from fedduet.paper.cell_specs import plan_part
from fedduet.paper.experiments import TARGETS
from fedduet.paper.measures import Results
from fedduet.paper.own_experiments import declare
from fedduet.paper.trials import TUNED
from fedduet.pipeline.plan import Plan

HERE = Path(__file__).parent
WHOLE = ("report", "paper")


class Section:
    """One table or figure."""

    def __init__(self, plan: Plan, name: str) -> None:
        self.name = name
        if name in plan.config.experiments:
            self.plan, self.target = declare(plan, name)
        else:
            self.plan, self.target = (
                trials.declare(plan) if name == TUNED else (plan, TARGETS[name])
            )
        self.parts = [(part, plan_part(self.plan, part)) for part in self.target.parts]
        tables = [other for other in names(plan) if files(other, plan)[0].endswith(".tex")]
        self.number = tables.index(name) + 1 if name in tables else None
        """Of a table. The user's own follow the paper's."""

    @cached_property
    def jobs(self) -> dict[str, Job]:
        seeds = (terms for _, specs in self.parts for spec in specs for terms in spec.seeds)
        return {term.job.key: term.job for terms in seeds for term in terms}


def _section(plan: Plan, name: str) -> Section:
    """The report and the PDF repeat all of them."""
    if name not in plan.sections:
        plan.sections[name] = Section(plan, name)
    return plan.sections[name]


class Output:
    """A table, a figure, the `report` or the `paper` with all of them, or the `tuned` settings."""

    def __init__(self, plan: Plan, name: str) -> None:
        if name not in (known := target_names(plan)):
            raise UserError(unknown("target", name, known))
        self.plan, self.name = plan, name
        within = [*TARGETS, *plan.config.experiments] if name in WHOLE else [name]
        self.sections = [_section(plan, other) for other in within]
        self.jobs = {key: job for section in self.sections for key, job in section.jobs.items()}
        self.writer, self.files = _writer_and_files(name, plan)

    @cached_property
    def key(self) -> str:
        """Changes whenever the output might: with its jobs, labels, configuration or code."""
        data = [*sorted(HERE.glob("templates/*.j2")), HERE / "reported.csv"]
        parts = [self.name, self.plan.config.model_dump_json(), fingerprint(self.writer)]
        specs = (spec for s in self.sections for _, of_part in s.parts for spec in of_part)
        parts += dict.fromkeys(label for spec in specs for label in spec.labels.values())
        parts += [*self.jobs, *(path.read_text("utf-8") for path in data)]
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]

    def is_published(self) -> bool:
        """Whether the files in the results are this output. The first carries its key."""
        paths = outputs(self.plan, self.name)
        marked = (path for path in paths if path.name == self.files[0])
        return all(map(Path.exists, paths)) and all(
            self.key.encode() in p.read_bytes() for p in marked
        )

    def publish(self) -> None:
        """Write the files from finished jobs, without torch."""
        contents = import_module(self.writer).write(self, Results(self.plan.results))
        paths = outputs(self.plan, self.name)
        with ExitStack() as stack:  # the first file, which carries the key, is put in place last
            for path, content in zip(paths, contents * 2, strict=True):
                stack.enter_context(atomic(path)).write_bytes(content)


def names(plan: Plan) -> list[str]:
    """All that `all` builds."""
    return [*TARGETS, *plan.config.experiments, *WHOLE]


def target_names(plan: Plan) -> list[str]:
    """An own experiment that is called `tuned` keeps that name."""
    return list(dict.fromkeys([*names(plan), TUNED]))


def checked_plan(config: Mapping[str, Any], results: Path, dry: bool = False) -> Plan:
    """A fault in an own experiment is an error whichever target is asked for."""
    (plan := Plan(config, results, dry)).check_data_options()
    for name in plan.config.experiments:
        declare(plan, name)
    ours, experiments = plan.config.ours, plan.config.experiments.values()
    lists = [plan.config.methods, *(experiment.methods for experiment in experiments)]
    if ours and not any(listed is None or ours in listed for listed in lists):
        raise UserError(f"ours is {ours}, which is neither in methods nor in an experiment.")
    return plan


def files(name: str, plan: Plan | None = None) -> list[str]:
    return _writer_and_files(name, plan)[1]


def outputs(plan: Plan, name: str) -> list[Path]:
    """The preset's own files, and their copies at the top of the results."""
    folders = (plan.results / plan.config.preset, plan.results)
    return [folder / file for folder in folders for file in files(name, plan)]


def _writer_and_files(name: str, plan: Plan | None) -> tuple[str, list[str]]:
    """The module whose `write(output, results)` returns these files' contents."""
    if name == "report":
        return "fedduet.paper.report", ["report.html", "comparison.csv", "claims.csv"]
    if name == "paper":
        return "fedduet.paper.document", ["paper.pdf"]
    own = plan.config.experiments.get(name) if plan else None
    if name == TUNED and not own:
        return "fedduet.paper.winners", ["tuned.yaml", "tuned.csv"]
    if (own and own.plot) or (name in TARGETS and TARGETS[name].drawing):
        return "fedduet.paper.figures.render", [f"{name}.{kind}" for kind in ("pdf", "png", "csv")]
    return "fedduet.paper.tables", [f"{name}.tex", f"{name}.csv"]
