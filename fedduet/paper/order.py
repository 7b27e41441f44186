"""An order for one table: its rows, the records behind each, and the configuration they follow."""

import hashlib
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from fedduet.config import Config
from fedduet.errors import UserError, unknown
from fedduet.federation.jobs import Run
from fedduet.paper.targets import FULL_TUNING, PEFT, REFERENCES, TARGETS, Target
from fedduet.plan import Plan
from fedduet.registry import declaration, method_names
from fedduet.source_code import fingerprint
from fedduet.values import Value

TEMPLATES = Path(__file__).with_name("templates")


class Row(Value):
    method: str
    variant: str
    label: str
    reference: bool
    personal: bool
    changed: dict[str, Any]
    """The settings that the preset or the user has set."""
    records: list[Path]
    """Relative to the results folder."""


class Order(Value):
    name: str
    config: Config
    rows: list[Row]

    @cached_property
    def key(self) -> str:
        """Changes whenever the table might: with its runs, its caption's facts, or its code."""
        templates = [path.read_text("utf-8") for path in sorted(TEMPLATES.glob("*.j2"))]
        parts = [self.model_dump_json(), fingerprint("fedduet.paper.render"), *templates]
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]

    def outputs(self, results: Path) -> list[Path]:
        """The preset's own files, and their copies at the top of `results`."""
        folders = (results / self.config.preset, results)
        return [folder / f"{self.name}.{kind}" for folder in folders for kind in ("csv", "tex")]

    def is_published(self, results: Path) -> bool:
        """Whether the files that lie in `results` answer this order."""
        paths = self.outputs(results)
        if not all(path.exists() for path in paths):
            return False
        return all(self.key.encode() in p.read_bytes() for p in paths if p.suffix == ".tex")


def plan_table(plan: Plan, name: str) -> tuple[Order, list[Run]]:
    if name not in TARGETS:
        raise UserError(unknown("table", name, TARGETS))
    config, target = plan.config, TARGETS[name]
    grid = list(
        product(
            config.datasets or target.datasets,
            config.partitions or target.partitions,
            config.tasks or target.tasks,
            config.seeds,
        )
    )
    rows, runs = [], []
    for choice in config.methods or _default_rows(target):
        method, _, variant = choice.partition(":")
        about, own = declaration(method).about, [plan.run(choice, *cell) for cell in grid]
        runs += own
        rows.append(
            Row(
                method=method,
                variant=variant,
                label=f"{about.label} ({variant})" if variant else about.label,
                reference=about.reference,
                personal=about.personal,
                changed=plan.changed_settings(choice),
                records=[run.output(Path()) for run in own],
            )
        )
    rows.sort(key=lambda row: row.reference)
    return Order(name=name, config=config, rows=rows), runs


def _default_rows(target: Target) -> list[str]:
    added = [name for name in method_names() if name not in FULL_TUNING + PEFT + REFERENCES]
    return [*target.methods, *added, *REFERENCES]
