"""Planning one table or figure, and judging whether it can be compared with the paper's."""

from functools import cache
from pathlib import Path
from typing import Any

from fedduet.backbone.folder import CHECKPOINTS
from fedduet.config import Config, load_config
from fedduet.core.job import Job
from fedduet.data.jobs import Data
from fedduet.data.source import source_of
from fedduet.paper.cells import plan_part
from fedduet.paper.request import Cell, Section, Setting
from fedduet.paper.targets import Target
from fedduet.pipeline.plan import Plan

PAPER_KEYS = (
    "backbone", "train_per_class", "test_per_class", "validation", "clients", "rounds",
    "participation", "random_crop", "optimisers", "evaluation", "template", "class_order",
    "initial_classes", "schedule",
)  # fmt: skip
"""A result whose configuration differs from the paper preset in one of these is not comparable."""


def plan_section(
    plan: Plan, name: str, target: Target, number: int | None
) -> tuple[Section, dict[str, Job]]:
    """The section, and by key the jobs whose outputs it reads."""
    varied = plan.varied(target.keys)
    parts = [(part, plan_part(varied, part)) for part in target.parts]
    cells = [cell for _, of_part in parts for cell in of_part]
    paths = {source.path: None for cell in cells for seed in cell.sources for source in seed}
    jobs: dict[str, Any] = {key: plan.jobs[key] for key in (path.split("/")[-2] for path in paths)}
    datasets = list({job.data.name: job.data for job in jobs.values()}.values())
    rows = list(dict.fromkeys(cell.arm.row for cell in cells if cell.key.partition))
    methods = (row.partition(":")[0] for row in rows)
    labels = {name: plan.methods.label(name) for name in (*rows, *methods)}
    config = plan.config
    setting = Setting(
        preset=config.preset,
        backbone=_backbone_name(config.backbone),
        seeds=config.seeds[:1] if target.parts[0].one_seed else config.seeds,
        validation=config.validation,
        own_optimisers=config.optimisers == "original",
        changed_settings={labels[row]: _changed(plan, row, cells) for row in rows},
        labels=labels | {data.name: source_of(data).label for data in datasets},
        unofficial=[source_of(data).label for data in datasets if not _is_official(data)],
        note_in_comment=config.comparison_note == "comment",
    )
    section = Section(
        name=name,
        number=number,
        is_own=name in config.experiments,
        caption=target.caption,
        caption_is_latex=target.latex,
        drawing=target.drawing,
        parts=parts,
        setting=setting,
        differences=_differences(plan, target, rows, datasets),
        whole=_is_whole(plan, target),
    )
    return section, jobs


def _differences(plan: Plan, target: Target, rows: list[str], datasets: list[Data]) -> list[str]:
    config, parts = plan.config, target.parts
    swept = {name for part in parts for arm in part.arms for name in arm.point}
    if any(part.class_orders for part in parts):
        swept.add("class_order")
    found = [k for k in PAPER_KEYS if k in swept or getattr(config, k) != getattr(_paper(), k)]
    if any(part.each != "round" for part in parts):
        found += [key for key in ("stop_after_task", "stop_after_round") if getattr(config, key)]
    if any(plan.changed_settings(row) for row in rows):
        found.append("settings")
    papers = {name for part in parts for name in part.datasets}
    if any(data.name not in papers or data.own or not _is_official(data) for data in datasets):
        found.append("datasets")
    return found


def _is_whole(plan: Plan, target: Target) -> bool:
    return all(
        set(part.methods) <= set(plan.config.methods or part.methods)
        and (part.each == "dataset" or set(plan.datasets(part.datasets)) == set(part.datasets))
        and set(plan.choices("partitions", part.partitions)) == set(part.partitions)
        and set(plan.choices("tasks", part.tasks)) == set(part.tasks)
        for part in target.parts
    )


def _changed(plan: Plan, row: str, cells: list[Cell]) -> dict[str, Any]:
    """Without the settings that all of the method's arms set for themselves."""
    swept = set.intersection(*(set(cell.arm.settings) for cell in cells if cell.arm.row == row))
    return {name: value for name, value in plan.changed_settings(row).items() if name not in swept}


def _backbone_name(backbone: str) -> str:
    """A local model is named without its place."""
    if backbone == "demo":
        return "a tiny backbone pretrained on printed numbers"
    if Path(backbone).suffix in CHECKPOINTS:
        return f"backbone {Path(backbone).name.removeprefix('local-dir:')}"
    if backbone.startswith("local-dir:"):
        return f"backbone {Path(backbone.removeprefix('local-dir:')).resolve().name}"
    return f"backbone {backbone}"


def _is_official(data: Data) -> bool:
    return [a.sha256 for a in data.archives] == [a.sha256 for a in source_of(data).archives]


@cache
def _paper() -> Config:
    return load_config({"preset": "paper"})
