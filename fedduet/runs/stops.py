"""The states at which stopped runs ended, from which a longer run goes on.

Runs that differ only in `stop_after_task` and `stop_after_round` do the same work up to the earlier
stop. They share one folder in the store, which is named after the run that never stops.
"""

from pathlib import Path

from fedduet.runs.checkpoint import Checkpoint, read_if_whole
from fedduet.runs.jobs import Run


class Stops:
    def __init__(self, run: Run, results: Path) -> None:
        self._folder = results / "store" / "stopped" / run.unstopped().key
        self._end = (run.steps, 0)
        """The tasks that this run finishes, and its rounds beyond them."""
        if run.stop_after_round:
            self._end = (run.steps - 1, run.stop_after_round)

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.write(self._folder / f"{checkpoint.task}-{checkpoint.rounds}.npz")

    def furthest(self, beyond: Checkpoint | None) -> Checkpoint | None:
        """The furthest state that this run can go on from, which may be its own checkpoint."""
        reached = (beyond.task, beyond.rounds) if beyond else (0, 0)
        for position, path in sorted(self._earlier().items(), reverse=True):
            if position > reached and (saved := read_if_whole(path)):
                return saved
        return beyond

    def remove_earlier(self) -> None:
        """Call this once the run has finished, and so has overtaken the shorter ones."""
        for path in self._earlier().values():
            path.unlink(missing_ok=True)

    def _earlier(self) -> dict[tuple[int, int], Path]:
        found = {}
        for path in self._folder.glob("[0-9]*-[0-9]*.npz"):
            tasks, rounds = map(int, path.stem.split("-"))
            if (tasks, rounds) < self._end:
                found[tasks, rounds] = path
        return found
