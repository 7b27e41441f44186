"""What a caption says about the runs behind a table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedduet.config import Config, load_config
from fedduet.federation.record import Record
from fedduet.paper.order import Order
from fedduet.paper.targets import Target

PROTOCOLS = {
    "dealt": "Test images are dealt evenly to the clients",
    "full": "Every client is scored on every test image",
    "matched": "Test images are dealt in proportion to the clients' training images",
}
PAPER_KEYS = (
    "backbone",
    "train_per_class",
    "test_per_class",
    "validation",
    "clients",
    "rounds",
    "participation",
    "random_crop",
    "optimisers",
    "evaluation",
)
"""A table whose configuration differs from the paper preset in one of these is not comparable."""


def caption(target: Target, order: Order, records: Sequence[Record]) -> str:
    return " ".join(_sentences(target, order, records))


def _sentences(target: Target, order: Order, records: Sequence[Record]) -> Iterator[str]:
    config, paper = order.config, load_config({"preset": "paper"})
    data = {record.run["data"]["name"]: record.data for record in records}
    yield target.caption
    if sum(not row.reference for row in order.rows) > 1:
        yield "The best is in bold."
    if any(row.reference for row in order.rows) and not order.rows[0].reference:
        yield "Rows below the thin rule are references that the paper lacks, and are never bold."
    seeds = ", ".join(map(str, config.seeds))
    yield f"Means over seeds {seeds}." if config.seeds[1:] else f"One seed ({seeds}), so no spread."
    yield f"{PROTOCOLS[config.evaluation]}; a client with private state uses its own model."

    if (
        any(getattr(config, key) != getattr(paper, key) for key in PAPER_KEYS)
        or any(row.changed for row in order.rows)
        or any(name not in target.datasets or not own["official"] for name, own in data.items())
    ):
        yield f"Not comparable with the paper: preset {config.preset}, {_backbone(config)}."
        scored = "validation" if config.validation else "test"
        for own in data.values():
            origin = "" if own["official"] else " (not the official archive)"
            sizes = f"{own['n_train']:,} training and {own['n_test']:,} {scored} images"
            yield f"{own['label']}{origin}: {sizes}."
        yield _training(config)
        yield from _changed_settings(order)


def _changed_settings(order: Order) -> Iterator[str]:
    labels = defaultdict(list)
    for row in order.rows:
        labels[", ".join(f"{key}={value}" for key, value in row.changed.items())].append(row.label)
    return (f"{', '.join(own)}: {changes}." for changes, own in labels.items() if changes)


def _backbone(config: Config) -> str:
    if config.backbone == "demo":
        return "a tiny backbone pretrained on printed numbers"
    if config.backbone.startswith("local-dir:"):
        return f"backbone {Path(config.backbone.removeprefix('local-dir:')).resolve().name}"
    return f"backbone {config.backbone}"


def _training(config: Config) -> str:
    facts = [f"Clients: {config.clients}", f"rounds per task: {config.rounds}"]
    if config.participation < 1:
        facts.append(f"participation: {config.participation:g}")
    if config.random_crop:
        facts.append("random crops")
    facts.append(
        "each method's own optimiser"
        if config.optimisers == "original"
        else "the paper's optimiser"
    )
    return "; ".join(facts) + "."
