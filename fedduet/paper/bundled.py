"""The paper's tables and figures, as far as the runs in a bundle fill them."""

from pathlib import Path

from fedduet.paper.experiments import COSTS
from fedduet.paper.measures import Results, Stored
from fedduet.paper.output import Output
from fedduet.paper.request import Request
from fedduet.pipeline.plan import Plan
from fedduet.runs.bundle import RUNS, check_bundle

BY_ROUND = ("table19", "table20")


def on_the_papers_grid(bundle: Path) -> tuple[Request, Results]:
    """Nothing is written to the bundle."""
    check_bundle(bundle)
    runs = (Stored(path).job for path in bundle.glob(RUNS))
    rounds = {run.stop_after_round for run in runs if run.stop_after_round and run.steps == 1}
    results = Results(bundle, partial=True)
    plan = Plan({"preset": "paper"}, bundle, dry=True)
    sections = {section.name: section for section in Output(plan, "report").sections}
    (costs,) = Output(plan, COSTS).sections
    if results.runs(costs.paths):
        sections[COSTS] = costs
    for name in BY_ROUND:  # a run that stopped within the first task gives the first rounds
        for stop in sorted(rounds, reverse=True):
            if not results.runs(sections[name].paths):
                (shorter,) = Output(plan.varied({"stop_after_round": stop}), name).sections
                sections[name] = shorter if results.runs(shorter.paths) else sections[name]
    request = Request(writer="fedduet.paper.report", files=[], sections=list(sections.values()))
    return request, results
