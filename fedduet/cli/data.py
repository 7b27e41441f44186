"""`fedduet data`: how an own dataset was read, before anything is trained on it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedduet.core.files import atomic
from fedduet.data.own import Dataset
from fedduet.data.store import Store

SHOWN, CLASSES, ACROSS = 10, 40, 8
"""The most files that are named, and the rows and columns of the contact sheet."""


def summary(dataset: Dataset, templates: Sequence[str]) -> str:
    rows = pd.DataFrame(dataset.rows)
    rows["class"] = [dataset.classes[number] for number in map(dataset.number, rows["label"])]
    by_class = pd.crosstab(rows["class"], rows["split"]).reindex(dataset.classes)
    by_class = by_class[["train", "test"]].reset_index().rename_axis(columns=None)
    by_class["prompt"] = [templates[0].replace("{}", c.replace("_", " ")) for c in dataset.classes]
    parts = [f"{dataset.path}: {len(rows)} images", by_class.to_string()]
    for column, title in (("domain", "domain"), ("client", "site"), ("step", "step")):
        named = rows[rows[column] != ""]
        if named.size:
            counts = pd.crosstab(named[column].rename(title), named["split"])
            parts.append(counts.rename_axis(columns=None).reset_index().to_string(index=False))
    skipped = dataset.passed_over
    more = [f"and {len(skipped) - SHOWN} more"] if len(skipped) > SHOWN else []
    parts.append("\n  ".join([f"Passed over: {len(skipped)}", *map(str, skipped[:SHOWN]), *more]))
    if dataset.white:
        parts.append(f"In its deep images, white is {dataset.white:g}.")
    return "\n\n".join([*parts, *dataset.notes])


def write_contact_sheet(store: Store, path: Path) -> None:
    """A row for each of the first classes, spread over its prepared images."""
    count = min(len(store.classes), CLASSES)
    figure = Figure((ACROSS + 2, count), layout="constrained")
    for label, row in enumerate(figure.subplots(count, ACROSS, squeeze=False)):
        rows = np.flatnonzero(store.labels == label)
        chosen = rows[np.unique(np.linspace(0, len(rows) - 1, ACROSS).astype(int))]
        for axes in row:
            axes.axis("off")
        for axes, number in zip(row, chosen, strict=False):
            axes.imshow(store.image(number))
        place = {"ha": "right", "va": "center", "transform": row[0].transAxes, "parse_math": False}
        row[0].text(-0.1, 0.5, store.classes[label][:24], **place)
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
