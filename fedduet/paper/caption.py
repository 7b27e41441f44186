"""What a caption says about the runs behind a table or figure."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from fedduet.backbone.folder import CHECKPOINTS
from fedduet.config import Config, load_config
from fedduet.core.job import Job
from fedduet.data.jobs import Data
from fedduet.data.source import source_of
from fedduet.paper.cell_specs import reading
from fedduet.paper.cells import fill
from fedduet.paper.latex import Verbatim, escape
from fedduet.paper.measures import Results
from fedduet.paper.output import Section
from fedduet.paper.significance import LEVEL, UNTESTABLE, is_untestable, tested
from fedduet.paper.targets import READINGS
from fedduet.runs.jobs import Run

PROTOCOLS = {
    "dealt": "Test images are dealt evenly to the clients",
    "full": "Every client is scored on every test image",
    "matched": "Test images are dealt in proportion to the clients' training images",
}
PAPER_KEYS = (
    "backbone", "train_per_class", "test_per_class", "validation", "clients", "rounds",
    "participation", "random_crop", "optimisers", "evaluation", "template", "class_order",
    "initial_classes",
)  # fmt: skip
"""A result whose configuration differs from the paper preset in one of these is not comparable."""


def comparable(section: Section) -> bool:
    """Whether its backbone, data, scale and settings are the paper's."""
    config, data = (
        section.plan.config,
        {_data(job).name: _data(job) for job in section.jobs.values()},
    )
    papers = {name for part in section.target.parts for name in part.datasets}
    return (
        all(getattr(config, key) == getattr(_paper(), key) for key in PAPER_KEYS)
        and not _varied(section) & {*PAPER_KEYS}
        and not (_stops(config) and any(part.each != "round" for part in section.target.parts))
        and not any(section.plan.changed_settings(method) for method in _methods(section))
        and all(
            name in papers and _is_official(dataset) and not dataset.own
            for name, dataset in data.items()
        )
    )


def _varied(section: Section) -> set[str]:
    """The keys that an own experiment varies, so that the configuration's value says nothing."""
    parts = section.target.parts
    swept = {name for part in parts for arm in part.arms for name in arm.point}
    return swept | {"class_order" for part in parts if part.class_orders}


def not_comparable(section: Section) -> str:
    config = section.plan.config
    backbone = "several backbones" if "backbone" in _varied(section) else backbone_name(config)
    return f"Not comparable with the paper: preset {config.preset}, {backbone}"


def _stops(config: Config) -> bool:
    return bool(config.stop_after_task or config.stop_after_round)


def caption(section: Section, results: Results) -> str:
    """As plain text, and whole."""
    return " ".join(
        [section.target.caption, *_aids(section, results), *_conditions(section, results)]
    )


def caption_for_latex(section: Section, results: Results) -> tuple[Verbatim, Verbatim]:
    """The caption, and one line for a comment beside it."""
    target, conditions = section.target, _conditions(section, results)
    moved = section.plan.config.comparison_note == "comment"
    first = " ".join(target.caption.split()) if target.latex else escape(target.caption)
    rest = " ".join([*_aids(section, results), *conditions * (not moved)])
    comment = " ".join(" ".join(conditions * moved).split())
    return Verbatim(f"{first} {escape(rest)}".strip()), Verbatim(comment)


def _aids(section: Section, results: Results) -> list[str]:
    """What a reader needs in order to read the numbers."""
    sentences = [] if section.target.drawing else list(_reading_aids(section))
    if any(part.each != "dataset" for part in section.target.parts):
        first = section.target.parts[0]
        seeds = section.plan.config.seeds[: 1 if first.one_seed else None]
        listed, orders = ", ".join(map(str, seeds)), len(first.class_orders)
        if orders > 1:
            sentences.append(f"Means over {orders} class orders, each with seeds {listed}.")
        else:
            sentences.append(
                f"Means over seeds {listed}."
                if seeds[1:]
                else f"One seed ({listed}), so no spread."
            )
    return sentences + list(_tests(section, results))


def _tests(section: Section, results: Results) -> Iterator[str]:
    ours = [s for part, specs in section.parts for s in specs if s.ours and part.rows == "arm"]
    if ours and not section.target.drawing:
        label = section.plan.methods.label(ours[0].arm.row)
        if not ours[0].seeds[1:]:
            yield f"Testing {label} against its rivals takes two seeds or more."
            return
        yield (
            f"± is one standard deviation. {label} is better than a value with †, and worse than "
            f"one with ‡ (paired two-sided t-test, Holm's correction in each column, p < {LEVEL})."
        )
        cells = (
            cell for part, specs in section.parts for cell in tested(part, fill(specs, results))
        )
        if any(is_untestable(cell) for cell in cells):
            yield (
                f"{UNTESTABLE} marks a difference that is the same at every seed, so that seeds "
                "cannot test it."
            )


def _conditions(section: Section, results: Results) -> list[str]:
    """How the runs were made, and how that differs from the Fed-Duet paper."""
    sentences = []
    own_table = any(part.arms and part.follows_reading for part in section.target.parts)
    if own_table and reading(section.plan) != READINGS[0]:
        sentences.append("Fed-Duet is as its authors' released code computes it.")
    sentences += _same_runs(section)
    if _methods(section):
        protocol = PROTOCOLS[section.plan.config.evaluation]
        sentences.append(f"{protocol}; a client with private state uses its own model.")
    if not comparable(section):
        sentences += _departures(section, results)
    return [*sentences, *_origins(section, results)]


def _same_runs(section: Section) -> Iterator[str]:
    """Rows that no setting tells apart, within one column."""
    labels: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for part, specs in section.parts:
        for spec in specs if part.rows == "arm" else ():
            labels[part.id, spec.arm.across, spec.job.key][spec.arm.label] = None
    for alike in dict.fromkeys(tuple(rows) for rows in labels.values() if len(rows) > 1):
        yield f"These rows are the same runs: {'; '.join(alike)}."


def _origins(section: Section, results: Results) -> Iterator[str]:
    """What differs between its runs without being in their keys."""
    runs = [
        stored for j in section.jobs.values() if isinstance(j, Run) and (stored := results.get(j))
    ]
    if imported := sum(run.imported for run in runs):
        yield f"Imported runs: {imported} of {len(runs)}."
    shows_memory = any("memory_mib" in part.metrics for part in section.target.parts)
    if older := shows_memory * sum("added_bytes" not in run.record.memory for run in runs):
        yield f"For {older} runs of an earlier release, memory is the whole process's peak."
    used = [run.record.environment for run in runs]
    kinds = {
        "precisions": [environment["precision"] for environment in used],
        "devices": [re.sub(r", \d+ threads", "", environment["device"]) for environment in used],
    }
    for library in dict.fromkeys(name for each in used for name in each["libraries"]):
        versions = [environment["libraries"].get(library, "unknown") for environment in used]
        kinds[f"versions of {library}"] = versions
    for kind, values in kinds.items():
        distinct = sorted({part for value in values for part in value.split(" then ")})
        if distinct[1:] or any("on features in" in value for value in distinct):
            yield f"Its runs mix {kind}: {'; '.join(distinct)}."
        elif kind == "precisions" and distinct and not distinct[0].startswith("float32"):
            yield f"The towers ran in {distinct[0]}."


def _reading_aids(section: Section) -> Iterator[str]:
    if any(part.bold for part in section.target.parts):
        yield "The best is in bold."
    for part, specs in section.parts[:1]:
        if part.delta and (ours := [spec.arm.label for spec in specs if spec.arm.ours]):
            yield f"Δ is the difference from {ours[0]}."
        if len({spec.reference for spec in specs}) > 1:
            lacking = " that the paper lacks" * (section.plan.config.comparison_note == "caption")
            yield f"Rows below the thin rule are references{lacking}; they are not bold."
        if part.unseen:
            label = _unseen_label(section, part.unseen)
            yield (
                f"Retained is the last zero-shot accuracy on {label}, "
                "which no method trained on. A method with weights for each class has none."
            )


def _unseen_label(section: Section, entry: str) -> str:
    plan = section.plan.varied({"datasets": [entry]})
    return plan.source(plan.listed_datasets[0]).label


def _departures(section: Section, results: Results) -> Iterator[str]:
    config = section.plan.config
    yield not_comparable(section) + "."
    stored = [result for job in section.jobs.values() if (result := results.get(job))]
    sizes = {
        result.job.data.name: result.record.data for result in stored if isinstance(result.job, Run)
    }
    scored = "validation" if config.validation else "test"
    for data in {_data(job).name: _data(job) for job in section.jobs.values()}.values():
        origin = "" if _is_official(data) else " (not the official archive)"
        if size := sizes.get(data.name):
            counts = f"{size['n_train']:,} training and {size['n_test']:,} {scored} images"
            yield f"{source_of(data).label}{origin}: {counts}{_sampled(data)}."
        elif origin:
            yield f"{source_of(data).label}{origin}."
    if _methods(section):
        clients = {job.partition.clients for job in section.jobs.values() if isinstance(job, Run)}
        yield _training(config, " or ".join(map(str, sorted(clients))), _varied(section))
        yield from _changed_settings(section)
        yield from _protocol(section)


def _sampled(data: Data) -> str:
    return ", sampled at random" if data.sample == "random" else ""


def _protocol(section: Section) -> Iterator[str]:
    config = section.plan.config
    runs = [job for job in section.jobs.values() if isinstance(job, Run)]
    if config.template and "template" not in _varied(section):
        first, more = config.template[0], len(config.template) - 1
        texts = f'"{first}"' + f", averaged with {more} more" * bool(more)
        without = dict.fromkeys(
            section.plan.methods.label(run.method) for run in runs if not run.template
        )
        yield f"Template: {texts}" + f"; not read by {', '.join(without)}" * bool(without) + "."
    if (order := runs[0].partition.class_order) is not None and "class_order" not in _varied(
        section
    ):
        yield f"Class order: seed {order}." if isinstance(order, int) else "Class order: as given."
    if _stops(config):
        within = f"round {config.stop_after_round} of " if config.stop_after_round else ""
        yield f"Runs stop after {within}task {config.stop_after_task or 1}."
    if initial := runs[0].partition.initial_classes:
        yield f"The first task has {initial} classes."


def _changed_settings(section: Section) -> Iterator[str]:
    """Without those that all of a method's rows set for themselves."""
    labels, arms = defaultdict(list), [spec.arm for _, planned in section.parts for spec in planned]
    for row in _methods(section):
        swept = set.intersection(*(set(arm.settings) for arm in arms if arm.row == row))
        settings = section.plan.changed_settings(row)
        changes = ", ".join(
            f"{name} unset" if value is None else f"{name}={value}"
            for name, value in settings.items()
            if name not in swept
        )
        labels[changes].append(section.plan.methods.label(row))
    return (f"{', '.join(names)}: {changes}." for changes, names in labels.items() if changes)


def backbone_name(config: Config) -> str:
    if config.backbone == "demo":
        return "a tiny backbone pretrained on printed numbers"
    if Path(config.backbone).suffix in CHECKPOINTS:
        return f"backbone {Path(config.backbone).name.removeprefix('local-dir:')}"
    if config.backbone.startswith("local-dir:"):
        return f"backbone {Path(config.backbone.removeprefix('local-dir:')).resolve().name}"
    return f"backbone {config.backbone}"


def _training(config: Config, clients: str, varied: set[str]) -> str:
    facts = [f"Clients: {clients}"]
    if "rounds" not in varied:
        facts.append(f"rounds per task: {config.rounds}")
    if config.participation < 1 and "participation" not in varied:
        facts.append(f"participation: {config.participation:g}")
    if config.random_crop:
        facts.append("random crops")
    original = config.optimisers == "original"
    facts.append(
        "each method's own optimiser" if original else "the paper's optimiser for its methods"
    )
    return "; ".join(facts) + "."


def _methods(section: Section) -> list[str]:
    """The rows that are trained, as METHOD or METHOD:VARIANT."""
    specs = (spec for _, planned in section.parts for spec in planned)
    return list(dict.fromkeys(s.arm.row for s in specs if isinstance(s.job, Run)))


def _data(job: Job) -> Data:
    data: Any = getattr(job, "data", job)
    return data


def _is_official(data: Data) -> bool:
    return [a.sha256 for a in data.archives] == [a.sha256 for a in source_of(data).archives]


@cache
def _paper() -> Config:
    return load_config({"preset": "paper"})
