"""The jobs that lead from an archive to client shards."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from fedduet.core.job import Job
from fedduet.core.values import Value
from fedduet.data.rows import DataOptions
from fedduet.data.schedules import AnySchedule, step_count

SITES = "sites"
"""The partition that an own dataset's `client` column gives."""
Sample = Literal["first", "random"]
"""Which images a cap keeps: the first by file name, or a fixed random sample."""


class Archive(Job):
    """A file of a dataset's distribution, identified by its checksum."""

    builder = "fedduet.data.download"
    unkeyed = frozenset({"urls", "found"})

    name: str
    sha256: str
    urls: tuple[str, ...] = ()
    found: Path | None = None
    """A local copy, or the folder that it unpacks to, which takes the place of the download."""

    def modules(self) -> tuple[str, ...]:
        return ()

    def output(self, results: Path) -> Path:
        return self.found or results / "store" / "archives" / self.key / self.name


class Own(Value):
    """What planning knows of the user's own dataset."""

    label: str
    checksum: str
    sizes: tuple[int, int, int]
    """Classes, training images and test images."""
    domains: tuple[str, ...]
    sites: int
    steps: int = Field(0, exclude_if=lambda steps: not steps)
    """The distinct values in its `step` column. Without one, this is in no key."""


class Data(Job):
    """A dataset's prepared images."""

    builder = "fedduet.data.prepare"
    unkeyed = frozenset({"found", "whole", "label", "reading"})
    added = frozenset({"sample"})

    name: str
    archives: tuple[Archive, ...] = ()
    own: Own | None = None
    found: Path | None = None
    """The folder or CSV file of an own dataset."""
    reading: DataOptions | None = None
    """Its options. What they change is in `own`."""
    train_per_class: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    sample: Sample = "first"
    validation: float = Field(0, ge=0, lt=1)
    whole: "Data | None" = None
    """For a validation split, the prepared images that it points into."""
    label: str | None = None
    """An own dataset's name in tables, if its folder was renamed since its first run."""

    @property
    def has_steps(self) -> bool:
        """Whether the dataset itself says when each image arrives."""
        return bool(self.own and self.own.steps)

    def inputs(self) -> list[Job]:
        return [self.whole] if self.whole else list(self.archives)

    def modules(self) -> tuple[str, ...]:
        return (self.builder, f"fedduet.data.{'own' if self.own else f'sources.{self.name}'}")

    def output(self, results: Path) -> Path:
        return results / "store" / "images" / self.name / self.key / "manifest.json"


def class_count(scheme: str) -> int | None:
    """The K in a partition `classesK`; None for any other."""
    match = re.fullmatch(r"classes([1-9][0-9]{0,5})", scheme)
    return int(match[1]) if match else None


def concentration(scheme: str) -> float | None:
    """Dirichlet's β in a partition's name; None for `iid`, `sites` and `classesK`."""
    if scheme in ("iid", SITES) or class_count(scheme):
        return None
    try:
        beta = float(scheme.removeprefix("beta")) if scheme.startswith("beta") else 0
    except ValueError:
        beta = 0
    if not 0 < beta < float("inf"):
        raise ValueError(
            f"{scheme!r} is no partition. Write iid, or β above 0 as in beta0.5, or each client's "
            "number of classes as in classes2"
        )
    return beta


def _canonical(scheme: str) -> str:
    beta = concentration(scheme)
    return scheme if beta is None else f"beta{beta:.12g}"


Scheme = Annotated[str, AfterValidator(_canonical)]


class Partition(Job):
    """At which step which client gets each training image."""

    builder = "fedduet.data.partition"
    added = frozenset({"class_order", "initial_classes", "capped", "schedule"})

    data: Data
    scheme: Scheme
    tasks: PositiveInt
    clients: PositiveInt
    seed: NonNegativeInt
    class_order: int | tuple[int, ...] | None = None
    initial_classes: PositiveInt | None = None
    capped: bool = False
    """A Dirichlet split gives no more classes to a client that has its even share."""
    schedule: AnySchedule = "together"

    @property
    def steps(self) -> int:
        return step_count(self.schedule, self.tasks)

    def output(self, results: Path) -> Path:
        return results / "store" / "partitions" / self.key / "owners.npz"


class Sizes(Job):
    """A dataset's numbers of classes and images. Unlike the images, they can travel in a bundle."""

    builder = "fedduet.data.sizes"

    data: Data

    def output(self, results: Path) -> Path:
        return results / "sizes" / self.key / "sizes.json"
