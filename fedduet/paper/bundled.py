"""The paper's tables and figures, as far as the runs in a bundle fill them."""

from pathlib import Path

from fedduet.paper.measures import Results, Stored
from fedduet.paper.output import Output
from fedduet.paper.request import Request
from fedduet.pipeline.plan import Plan
from fedduet.runs.bundle import RUNS, check_bundle
from fedduet.runs.jobs import Run

BY_ROUND = ("table19", "table20")


def on_the_papers_grid(bundle: Path) -> tuple[Request, Results]:
    """Nothing is written to the bundle."""
    check_bundle(bundle)
    stand_ins, rounds = {}, set()
    for path in sorted(bundle.glob(RUNS)):
        stored = Stored(path)
        if stored.job.half_on_cpu and stored.job.key == stored.record.key:
            stand_ins[_as_on_a_gpu(stored.job).output(Path()).as_posix()] = path
        if stored.job.stop_after_round and stored.job.stop_after_task == 1:
            rounds.add(stored.job.stop_after_round)
    results = Results(bundle, partial=True, stand_ins=stand_ins)
    plan = Plan({"preset": "paper"}, bundle, dry=True)
    sections = {section.name: section for section in Output(plan, "report").sections}
    for name in BY_ROUND:  # a run that stopped within the first task gives the first rounds
        for stop in sorted(rounds, reverse=True):
            if not results.runs(sections[name].paths):
                (shorter,) = Output(plan.varied({"stop_after_round": stop}), name).sections
                sections[name] = shorter if results.runs(shorter.paths) else sections[name]
    return Request(
        writer="fedduet.paper.report", files=[], sections=list(sections.values())
    ), results


def _as_on_a_gpu(run: Run) -> Run:
    """`mixed_precision: always` has a key of its own, but computes as the default does on a GPU."""
    features = run.features and run.features.replaced(half_on_cpu=False)
    return run.replaced(half_on_cpu=False, features=features)
