"""The import paths of earlier releases. Importing `fedduet` makes them work."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "errors": "core.errors",
    "files": "core.files",
    "job": "core.job",
    "names": "core.names",
    "seeds": "core.seeds",
    "source_code": "core.source_code",
    "values": "core.values",
    "federation.checkpoint": "runs.checkpoint",
    "federation.jobs": "runs.jobs",
    "federation.record": "runs.record",
    "federation.saved": "runs.saved",
    "federation.train": "runs.train",
    "evaluation.classifier": "runs.classifier",
    "repair": "runs.repair",
    "declarations": "plugins.declarations",
    "own_methods": "plugins.own_methods",
    "registry": "plugins.registry",
    "spelling": "config.spelling",
    "attempt": "pipeline.progress",
    "gpus": "pipeline.gpus",
    "local_files": "pipeline.local_files",
    "plan": "pipeline.plan",
    "status": "pipeline.status",
    "worker": "pipeline.worker",
    "forecast": "pipeline.cost.forecast",
    "pace": "pipeline.cost.stopwatch",
    "rehearsal": "pipeline.cost.timed_run",
    "workload": "pipeline.cost.work",
    "paper.order": "paper.output",
    "paper.slots": "paper.cell_specs",
    "commands": "cli.commands",
    "console": "cli.console",
    "handover": "pipeline.job_json paper.request",
    "project": "cli.init config.presets pipeline.conda",
}
"""Below `fedduet`: each old module, and those that now hold its names."""

RENAMED = {
    "gpus": {"own_gpu": "claim_gpu"},
    "handover": {
        "order_file": "request_file",
        "place_order": "write_request",
        "read_order": "read_request",
    },
    "paper.order": {"Order": "Output"},
    "paper.slots": {"Slot": "CellSpec"},
    "rehearsal": {"Rehearsal": "TimedRun"},
    "workload": {"Workload": "Work", "workload": "work"},
}


def present_modules(name: str) -> list[str]:
    """Where a module's names are now."""
    moved = MOVED.get(name.removeprefix("fedduet.")) if name.startswith("fedduet.") else None
    return [f"fedduet.{module}" for module in moved.split()] if moved else [name]


class Importer:
    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        loader: Any = cls
        return None if present_modules(name) == [name] else ModuleSpec(name, loader)

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Python's default will do."""

    @staticmethod
    def exec_module(old: ModuleType) -> None:
        """A module that only moved is the same object under both names."""
        modules = list(map(import_module, present_modules(old.__name__)))
        renamed = RENAMED.get(old.__name__.removeprefix("fedduet."), {})
        if not renamed and not modules[1:]:
            sys.modules[old.__name__] = modules[0]
            return
        names = {n: v for module in modules for n, v in vars(module).items() if n[0] != "_"}
        vars(old).update(names, **{before: names[now] for before, now in renamed.items()})
