"""How far a grid has come, and how long the rest will take."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedduet.core.job import Job, with_inputs
from fedduet.federation.record import IMPORTED, Record
from fedduet.pipeline.cost import estimate
from fedduet.pipeline.cost.work import duration
from fedduet.pipeline.progress import Standing, standing
from fedduet.runs.damage import damaged
from fedduet.runs.jobs import Run

STATES = ("finished", "running", "failed", "pending")


def describe(jobs: Iterable[Job], results: Path, on_gpu: bool = False) -> str:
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
        if on_gpu:
            lines.append(_estimated(runs, standings))
        if unbuilt := sum(standings[job.key].state != "finished" for job in inputs):
            lines.append(
                f"Not counted: {unbuilt} inputs, such as features, that are still to be built."
            )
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
    """A run's time comes from its own pace, or else from that of runs like it that were made here.

    Another method, backbone or machine can be faster by a factor of thousands.
    """
    spent: dict[tuple[object, ...], float] = defaultdict(float)
    counted: dict[tuple[object, ...], float] = defaultdict(float)
    for run in runs:
        output = run.output(results)
        if standings[run.key].state == "finished" and not output.with_name(IMPORTED).exists():
            spent[_kind(run)] += sum(Record.read(output).seconds.values())
            counted[_kind(run)] += estimate.seconds(run).alone

    estimates, unknown = [], Counter[str]()
    for run in runs:
        now, kind = standings[run.key], _kind(run)
        if now.state == "finished":
            continue
        if now.seconds_left is not None:
            estimates.append(now.seconds_left)
        elif kind in spent:
            whole = estimate.seconds(run).alone * spent[kind] / counted[kind]
            estimates.append((1 - now.done) * whole)
        else:
            unknown[run.method] += 1

    reason = f"no run like those of {', '.join(unknown)} has finished here"
    if not estimates:
        return f"Time left: unknown, since {reason}. `fedduet plan` times them."
    left = sum(estimates)
    text = f"about {duration(left)} on one device"
    if running > 1:
        text += f", or {duration(left / running)} on the {running} in use"
    if unknown:
        return (
            f"Time left: unknown for {unknown.total()} runs, since {reason}. "
            f"The other {len(estimates)} take {text}."
        )
    return f"Time left: {text}."


def _estimated(runs: list[Run], standings: Mapping[str, Standing]) -> str:
    waiting = [run for run in runs if standings[run.key].state != "finished"]
    left = sum((1 - standings[run.key].done) * estimate.seconds(run).alone for run in waiting)
    return f"By counted work, an RTX 4090 would need an estimated {duration(left)}, run by run."


def _kind(run: Run) -> tuple[object, ...]:
    """Runs of one kind take about the same time for the same work."""
    return run.method, run.weights.key, run.settings.get("random_crop"), run.half_on_cpu
