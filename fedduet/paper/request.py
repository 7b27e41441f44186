"""What planning writes down for a table or figure. Rendering reads only this and the records."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from fedduet.core.errors import UserError
from fedduet.core.files import atomic
from fedduet.core.source_code import fingerprint
from fedduet.core.values import Value
from fedduet.paper.measures import Results
from fedduet.paper.targets import Arm, Part

HERE = Path(__file__).parent


class Key(NamedTuple):
    """The columns of reported.csv that say which number this is."""

    table: str
    dataset: str
    partition: str
    tasks: str
    method: str
    variant: str
    metric: str


class Lookup(NamedTuple):
    """One value in one file."""

    path: str
    metric: str
    at: Any
    """The metric's argument, such as a task's number."""


@dataclass(frozen=True)
class Cell:
    """One number of a table or figure."""

    key: Key
    labels: Mapping[str, str]
    """Its place on each axis."""
    sources: Sequence[Sequence[Lookup]]
    """For each seed, the values whose mean it is."""
    arm: Arm = field(default_factory=lambda: Arm(""))
    printed_as: Key | None = None
    """The paper's number that it corresponds to. The demo's data stands in for the paper's."""
    reference: bool = False
    ours: bool = False
    """The `ours` key names its method. `arm.ours` marks the Fed-Duet paper's own choice."""


class Setting(Value):
    """What a caption must say, and no record does."""

    preset: str
    backbone: str
    seeds: list[int]
    validation: float
    own_optimisers: bool
    changed_settings: dict[str, dict[str, Any]]
    """By a method's label, the settings that the preset or the user has set."""
    labels: dict[str, str]
    """Of the methods and datasets, by the names in their records."""
    unofficial: list[str]
    """The labels of datasets that are not from the official archives."""
    note_in_comment: bool


class Section(Value):
    """One table or figure."""

    name: str
    number: int | None
    """Of a table. The user's own follow the paper's."""
    is_own: bool
    caption: str
    caption_is_latex: bool
    drawing: str
    parts: list[tuple[Part, list[Cell]]]
    setting: Setting
    differences: list[str]
    """The keys of the configuration in which its runs differ from the paper's."""
    whole: bool
    """Whether it has the paper's methods, datasets, partitions and tasks, and no other grid."""

    @property
    def comparable(self) -> bool:
        """Whether its backbone, data, scale and settings are the paper's."""
        return not self.differences

    @property
    def cells(self) -> list[Cell]:
        return [cell for _, cells in self.parts for cell in cells]

    @property
    def paths(self) -> list[str]:
        """The files that it reads, below the results."""
        sources = (source for cell in self.cells for seed in cell.sources for source in seed)
        return list(dict.fromkeys(source.path for source in sources))


class Request(Value):
    """A table, a figure, the `report` or the `paper` with all of them, or the `tuned` settings."""

    writer: str
    """The module whose `write(request, results)` returns the contents of the `files`."""
    files: list[str]
    sections: list[Section]

    @property
    def setting(self) -> Setting:
        return self.sections[0].setting

    @cached_property
    def key(self) -> str:
        """Changes with the output's runs, its labels, and the code that writes it."""
        data = [*sorted(HERE.glob("templates/*.j2")), HERE / "reported.csv"]
        texts = [self.model_dump_json(), fingerprint(self.writer)]
        texts += [path.read_text("utf-8") for path in data]
        return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]

    def is_published(self, results: Path) -> bool:
        """Whether the files in the results are these. The first carries the key."""
        paths = places(results, self.setting.preset, self.files)
        if not all(path.exists() for path in paths):
            return False
        return all(self.key.encode() in p.read_bytes() for p in paths if p.name == self.files[0])

    def publish(self, results: Path) -> None:
        """Write the files from finished jobs, without torch."""
        contents = import_module(self.writer).write(self, Results(results))
        paths = places(results, self.setting.preset, self.files)
        with ExitStack() as stack:  # the first file, which carries the key, is put in place last
            for path, content in zip(paths, contents * 2, strict=True):
                stack.enter_context(atomic(path)).write_bytes(content)


def places(results: Path, preset: str, files: Sequence[str]) -> list[Path]:
    """The preset's own files, and then their copies at the top of the results."""
    return [folder / file for folder in (results / preset, results) for file in files]


def read_request(path: Path) -> Request:
    """The file is named after the key that it had when it was planned."""
    try:
        request = Request.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise UserError(f"{path} is not a request that this fedduet planned.") from error
    if request.key != path.stem:
        raise UserError("the code has changed since this output was planned. Call again.")
    return request
