"""How far a grid has come, and how long the rest will take."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean

from fedduet.core.job import Job, with_inputs
from fedduet.pipeline.cost.work import NOMINAL, duration
from fedduet.pipeline.progress import Standing, standing
from fedduet.runs.jobs import Run
from fedduet.runs.record import Record
from fedduet.runs.repair import damaged

STATES = ("finished", "running", "failed", "pending")


def describe(jobs: Iterable[Job], results: Path) -> str:
    """Counts of the runs, a line for each job that is running or has failed, and the time left."""
    jobs = list(jobs)
    standings = {job.key: _standing(job, results) for job in jobs}
    waiting = [job for job in jobs if standings[job.key].state != "finished"]
    inputs = [job for job in with_inputs(waiting) if job.key not in standings]
    standings |= {job.key: standing(job.output(results)) for job in inputs}

    runs = [job for job in jobs if isinstance(job, Run)]
    counts: Counter[str] = Counter(standings[run.key].state for run in runs)
    lines = [f"{len(runs)} runs: " + ", ".join(f"{counts[state]} {state}" for state in STATES)]
    for state in ("running", "failed"):
        listed = (job for job in inputs + waiting if standings[job.key].state == state)
        lines += [_line(job, standings[job.key]) for job in listed]
    if counts["finished"] < len(runs):
        lines.append(_time_left(runs, standings, results, counts["running"]))
    return "\n".join(lines)


def failures(jobs: Iterable[Job], results: Path) -> list[str]:
    standings = ((job, standing(job.output(results))) for job in jobs)
    return [_line(job, now) for job, now in standings if now.state == "failed"]


def _standing(job: Job, results: Path) -> Standing:
    if path := damaged(job, results):
        return Standing("failed", reason=f"{path} is damaged")
    return standing(job.output(results))


def _line(job: Job, now: Standing) -> str:
    name = job.name if isinstance(job, Run) else f"{type(job).__name__.lower()} {job.key}"
    line = f"{now.state:8} {name} at {now.done:.0%}: {now.reason.splitlines()[0]}"
    if now.seconds_left:
        line += f", about {duration(now.seconds_left)} left"
    return line + (f"\n{'':8} log: {now.log}" if now.log else "")


def _time_left(
    runs: list[Run], standings: Mapping[str, Standing], results: Path, running: int
) -> str:
    """The nominal pace, corrected for each run by the finished runs that are most like it."""

    def kinds(run: Run) -> list[tuple[str, ...]]:
        return [(run.method, run.data.name), (run.method,), ()]

    finished = defaultdict(list)
    for run in runs:
        if standings[run.key].state == "finished":
            seconds = sum(Record.read(run.output(results)).seconds.values())
            for kind in kinds(run):
                finished[kind].append((seconds, NOMINAL.seconds(run)))
    if not finished:
        return "Time left: unknown until a run has finished."
    paces = {
        kind: fmean(s for s, _ in times) / fmean(n for _, n in times)
        for kind, times in finished.items()
    }
    left, guessed = 0.0, 0
    for run in runs:
        kind = next(kind for kind in kinds(run) if kind in paces)
        left += (1 - standings[run.key].done) * paces[kind] * NOMINAL.seconds(run)
        guessed += not kind
    text = f"Time left: about {duration(left)} on one device"
    text += f", or {duration(left / running)} on the {running} in use." if running > 1 else "."
    return text + (f" For {guessed} runs this is other methods' pace." if guessed else "")
