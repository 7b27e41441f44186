"""One output: the tables and figures in it, planned under one configuration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedduet.core.errors import UserError, unknown
from fedduet.core.job import Job
from fedduet.paper import trials
from fedduet.paper.experiments import COSTS, SHORT_RUNS, TARGETS
from fedduet.paper.own_experiments import declare
from fedduet.paper.request import Request, Section
from fedduet.paper.sections import plan_section
from fedduet.paper.trials import TUNED
from fedduet.pipeline.plan import Plan

WHOLE = ("report", "paper")


class Output:
    """A target's `jobs`, and the `request` from which it is written once they have finished."""

    def __init__(self, plan: Plan, name: str) -> None:
        if name not in target_names(plan):
            raise UserError(unknown("target", name, target_names(plan)))
        self.plan, self.name = plan, name
        within = [*TARGETS, *plan.config.experiments] if name in WHOLE else [name]
        planned = [_section(plan, other) for other in within]
        self.sections = [section for section, _ in planned]
        self.jobs = {key: job for _, jobs in planned for key, job in jobs.items()}
        writer, self.files = _writer_and_files(name, plan)
        self.request = Request(writer=writer, files=self.files, sections=self.sections)

    def publish(self) -> None:
        self.request.publish(self.plan.results)


def _section(plan: Plan, name: str) -> tuple[Section, dict[str, Job]]:
    """Each is planned once, though the report and the PDF repeat all of them."""
    if name not in plan.sections:
        if name in plan.config.experiments:
            varied, target = declare(plan, name)
        elif name == TUNED:
            varied, target = trials.declare(plan)
        elif name == COSTS:
            varied, target = plan, SHORT_RUNS
        else:
            varied, target = plan, TARGETS[name]
        tables = [other for other in target_names(plan) if files(other, plan)[0].endswith(".tex")]
        number = tables.index(name) + 1 if name in tables else None
        plan.sections[name] = plan_section(varied, name, target, number)
    return plan.sections[name]


def names(plan: Plan) -> list[str]:
    """All that `all` builds."""
    return [*TARGETS, *plan.config.experiments, *WHOLE]


def target_names(plan: Plan) -> list[str]:
    return [*names(plan), COSTS, TUNED]


def checked_plan(config: Mapping[str, Any], results: Path, dry: bool = False) -> Plan:
    """A fault in an own experiment is an error whichever target is asked for."""
    plan = Plan(config, results, dry)
    plan.check_data_options()
    for name in plan.config.experiments:
        declare(plan, name)
    ours, experiments = plan.config.ours, plan.config.experiments.values()
    lists = [plan.config.methods, *(experiment.methods for experiment in experiments)]
    if ours and not any(listed is None or ours in listed for listed in lists):
        raise UserError(f"ours is {ours}, which is neither in methods nor in an experiment.")
    return plan


def files(name: str, plan: Plan) -> list[str]:
    return _writer_and_files(name, plan)[1]


def _writer_and_files(name: str, plan: Plan) -> tuple[str, list[str]]:
    """The module whose `write(request, results)` returns these files' contents."""
    if name == "report":
        return "fedduet.paper.report", ["report.html", "comparison.csv", "claims.csv"]
    if name == "paper":
        return "fedduet.paper.document", ["paper.pdf"]
    own = plan.config.experiments.get(name)
    if name == TUNED:
        return "fedduet.paper.winners", ["tuned.yaml", "tuned.csv"]
    if (own and own.plot) or (name in TARGETS and TARGETS[name].drawing):
        return "fedduet.paper.figures.render", [f"{name}.{kind}" for kind in ("pdf", "png", "csv")]
    return "fedduet.paper.tables", [f"{name}.tex", f"{name}.csv"]
