"""The user's own dataset: its classes, splits, domains and sites, from its rows."""

import hashlib
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from fedduet.core.errors import UserError
from fedduet.core.files import remembered, sha256_of_all
from fedduet.core.seeds import derive
from fedduet.data.class_names import named
from fedduet.data.depth import FULL, white_level
from fedduet.data.jobs import Own
from fedduet.data.listing import read_listing
from fedduet.data.rows import DataOptions, Row, dataset_label, folded, option
from fedduet.data.source import Contents, Entry

TEST_SHARE = 0.2
"""Of each class, where the dataset names no split."""
LONG_NAME = 40
"""Words."""


class Dataset:
    def __init__(self, path: Path, options: DataOptions | None = None) -> None:
        self.path, self._root = path, path if path.is_dir() else path.parent
        self.options = options or DataOptions()
        rows, self.passed_over, self.notes = read_listing(path, self.options)
        rows = named(rows, path, self.options)
        _refuse_repeats(rows)
        self.domains = _values(rows, "domain")  # as they first appear, which is the stream's order
        self.rows = _with_splits(sorted(rows, key=self._name))
        self.classes = sorted(_values(self.rows, "label"), key=folded)
        trained = [row for row in self.rows if row.split == "train"]
        self.sites = sorted(_values(trained, "client"), key=folded)
        self.steps = sorted({_step(row) for row in trained}) if _values(trained, "step") else []
        if self.steps and self.domains[1:]:
            raise UserError(
                f"{path} has both domains and steps, and each would give its order. "
                "Rename one of the two columns."
            )
        for column, names in (("label", self.classes), ("domain", self.domains)):
            present = {(folded(getattr(row, column)), row.split) for row in self.rows}
            for name, split in ((name, split) for name in names for split in ("train", "test")):
                if (folded(name), split) not in present:
                    raise UserError(f"{path}: the {column} {name!r} has no {split} image.")
        if len(self.classes) < 2:
            raise UserError(f"{path} has the one class {self.classes[0]!r}, and needs two or more.")
        self._numbers = {folded(name): number for number, name in enumerate(self.classes)}
        self._files = list(dict.fromkeys(row.path for row in self.rows))
        for name in (name for name in self.classes if len(name.split()) > LONG_NAME):
            start = " ".join(name.split()[:6])
            self.notes.append(f"the class name {start!r}... is long. CLIP reads 77 tokens of it.")

    def number(self, label: str) -> int:
        return self._numbers[folded(label)]

    @cached_property
    def white(self) -> float | None:
        """The value that is white in its deep images, if it has any."""

        def measure() -> str:
            images = ((row.place, _loader(row)()) for row in self.rows)
            return json.dumps(white_level(images, option(self.path, "white_level", "VALUE")))

        return self.options.white_level or json.loads(remembered(self._files, "white", measure))

    def contents(self) -> Contents:
        part, site = (
            {folded(name): number for number, name in enumerate(names)}
            for names in (self.domains, self.sites)
        )
        splits: dict[str, list[Entry]] = {"train": [], "test": []}
        for row in self.rows:
            client = site.get(folded(row.client), -1) if row.split == "train" else -1
            step = self.steps.index(_step(row)) if self.steps and row.split == "train" else -1
            numbers = part.get(folded(row.domain), 0), client, step
            entry = Entry(self._name(row), self.number(row.label), _loader(row), *numbers)
            splits[row.split].append(entry)
        return Contents(self.classes, splits["train"], splits["test"], self.white)

    def describe(self, checksum: Callable[[Sequence[Path]], str] = sha256_of_all) -> Own:
        """Its identity is its images and their places, however the list of them is written."""
        classes, *splits = self.contents()[:3]
        train, test = ([(e.name, e.label, e.part, e.site) for e in split] for split in splits)
        scaled = [] if self.white in (None, FULL) else [self.white]
        steps = [entry.step for entry in splits[0]] if self.steps else []
        content = ascii([classes, train, test, checksum(self._files), *scaled, *steps])
        return Own(
            label=dataset_label(self.path),
            checksum=hashlib.sha256(content.encode()).hexdigest(),
            sizes=(len(classes), len(train), len(test)),
            domains=tuple(self.domains) if self.domains[1:] else (),
            sites=len(self.sites),
            steps=len(self.steps),
        )

    def _name(self, row: Row) -> str:
        name = unicodedata.normalize("NFC", os.path.relpath(row.path, self._root))
        return name if row.member is None else f"{name}#{row.member:08}"


def _step(row: Row) -> int:
    """pandas writes 1.0 for 1 in a column with gaps. 2.024 is refused, since it may be 2024."""
    if not (match := re.fullmatch(r"(-?[0-9]{1,18})(\.0)?", row.step)):
        raise UserError(
            f"{row.place}: the step is {row.step!r}. Write a whole number, such as 2024."
        )
    return int(match[1])


def _loader(row: Row) -> Callable[[], bytes]:
    return row.load or row.path.read_bytes


@contextmanager
def read(path: Path, planned: Own, options: DataOptions | None = None) -> Iterator[Contents]:
    dataset = Dataset(path, options)
    if dataset.describe().model_copy(update={"label": planned.label}) != planned:
        raise UserError(f"{path} has changed since this job was planned. Call again.")
    yield dataset.contents()


def _values(rows: Sequence[Row], column: str) -> list[str]:
    """A column's distinct values, each as first spelt. It is filled in every row, or in none."""
    spelt: dict[str, str] = {}
    for row in rows:
        spelt.setdefault(folded(getattr(row, column)), getattr(row, column))
    if "" in spelt and len(spelt) > 1:
        place = next(row.place for row in rows if not getattr(row, column))
        raise UserError(f"{place}: the {column} is empty, but other images have one.")
    return [value for value in spelt.values() if value]


def _refuse_repeats(rows: Iterable[Row]) -> None:
    """One file in both splits would be tested on after being trained on."""
    seen: dict[tuple[str, int | None], Row] = {}
    for row in rows:
        if (first := seen.setdefault((os.path.normpath(row.path), row.member), row)) is not row:
            raise UserError(f"{row.place}: {row.path.name} is listed already, at {first.place}.")


def _with_splits(rows: list[Row]) -> list[Row]:
    """`val` is scored where there is no `test`, and trained on otherwise."""
    if (splits := _values(rows, "split")) not in ([], ["train"]):
        val = "train" if "test" in splits else "test"
        return [row._replace(split=val) if row.split == "val" else row for row in rows]
    groups = defaultdict(list)
    for row in rows:
        groups[folded(row.domain), folded(row.label)].append(row)
    tested = set()
    for group, members in groups.items():
        count = max(1, round(TEST_SHARE * len(members))) if members[1:] else 0
        tested |= {members[i] for i in derive("split", *group).permutation(len(members))[:count]}
    return [row._replace(split="test" if row in tested else "train") for row in rows]
