"""`fedduet clean`: list what is unused, and remove a run only if it is named or confirmed."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from fedduet.core.errors import UserError
from fedduet.paper.experiments import COSTS
from fedduet.paper.output import Output
from fedduet.paper.trials import TUNED
from fedduet.pipeline.cost.forecast import size_text
from fedduet.pipeline.plan import Plan
from fedduet.pipeline.unused import Unused, running, unused


def clean(plan: Plan, remove: bool, runs: Sequence[str] | None) -> None:
    """`runs` holds the keys of runs to remove. If it is empty, the user is asked about all."""
    jobs = list(Output(plan, "report").jobs.values())
    for name in (COSTS, TUNED):
        with suppress(UserError):  # a configuration need not allow short runs, or tuning
            jobs += Output(plan, name).jobs.values()
    found = unused(jobs, plan.results)
    doomed = []
    if remove:
        doomed = [entry for entry in found if not entry.trained]
        if runs is not None:
            trained = [entry for entry in found if entry.trained]
            doomed += _named(trained, runs) if runs else _confirmed(trained, plan)
    if doomed and (busy := running(plan.results)):
        raise UserError(f"a job is at work ({busy[0]}), and may need these. Call again later.")

    for entry in found:
        if entry in doomed:
            entry.remove()
        _show("removed" if entry in doomed else "unused", entry)
    if not found:
        print("Nothing is unused.")
    elif left := [entry for entry in found if entry not in doomed]:
        size = size_text(sum(entry.size for entry in left) / 1e6)
        print(
            f"{size} is unused under this configuration; another may use it. --remove frees what "
            "can be built again, and --remove --runs KEY... those runs too."
        )


def _named(trained: list[Unused], keys: Sequence[str]) -> list[Unused]:
    if missing := sorted(set(keys) - {entry.folder.name for entry in trained}):
        raise UserError(f"no unused run has the key {missing[0]}. Nothing was removed.")
    return [entry for entry in trained if entry.folder.name in keys]


def _confirmed(trained: list[Unused], plan: Plan) -> list[Unused]:
    if not trained:
        return []
    for entry in trained:
        _show("unused", entry)
    print(
        f"This configuration (preset {plan.config.preset}) does not use these {len(trained)} runs. "
        "Another may, and only training brings them back."
    )
    if not sys.stdin.isatty():
        raise UserError("nothing was removed. Name the runs to remove, as in --runs KEY KEY.")
    with suppress(EOFError):
        answer = input(f"To remove them, type their number, {len(trained)}: ")
        if answer.strip() == str(len(trained)):
            return trained
    raise UserError("nothing was removed.")


def _show(state: str, entry: Unused) -> None:
    print(f"{state:8}{size_text(entry.size / 1e6):>9}  {entry.folder}")
