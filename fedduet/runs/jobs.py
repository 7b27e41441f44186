"""The job that trains and scores one method in one setting with one seed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from fedduet.backbone.jobs import Anchors, AnyWeights, Features, OnTowers
from fedduet.core.identity import Unit, UserModule
from fedduet.core.job import Job
from fedduet.data.jobs import Data, Partition
from fedduet.data.protocol import TEST_CROP, UNDERSCORED, ProtocolName
from fedduet.federation.counts import Protocol

CHECKPOINT = "checkpoint.npz"


class Run(OnTowers):
    builder = "fedduet.runs.train"
    unkeyed = OnTowers.unkeyed | {"as_before", "row", "user_code", "traits"}
    added = frozenset(
        {
            "protocol",
            "template",
            "files",
            "stop_after_task",
            "stop_after_round",
            "trial",
            "unseen",
            "unseen_features",
        }
    )

    method: str
    settings: dict[str, Any]
    """Every field of the method's `Settings`, validated."""
    data: Data
    partition: Partition
    """It also holds the number of tasks and clients, and the run's seed."""
    weights: AnyWeights
    features: Features | None = None
    anchors: Anchors | None = None
    evaluation: Protocol = "dealt"
    protocol: ProtocolName = "standard"
    template: tuple[str, ...] = ()
    """Texts with {} for the class name, in place of the method's own."""
    files: dict[str, str] = Field({})
    """The checksums of the data files that the method declares."""
    stop_after_task: PositiveInt | None = None
    stop_after_round: PositiveInt | None = None
    """Of that task. Both count from 1. Up to there, the run is the same as the whole one."""
    trial: bool = False
    """A trial of tuning. If it diverges, it ends with a record in which no answer is right."""
    unseen: Data | None = None
    """A dataset that it never trains on, and is tested on at the end."""
    unseen_features: Features | None = None
    as_before: tuple[str, ...] = ()
    """The settings that stay out of the key."""
    row: str = ""
    """What sets it apart from the method's other rows: its variant, and what a table sweeps."""
    user_code: dict[str, UserModule] = Field({})
    traits: tuple[str, ...] = ()
    """The flags in the method's `About` that are set, for estimates of cost."""

    @classmethod
    def from_record(cls, stored: Mapping[str, Any]) -> "Run":
        """From a record's `run`, which in version 2 has one field that is no longer used."""
        return cls(**{name: value for name, value in stored.items() if name != "known_as"})

    @property
    def unit(self) -> Unit:
        return Unit(self.modules(), self.user_code)

    @property
    def steps(self) -> int:
        """The steps after which it is scored."""
        return self.stop_after_task or self.partition.steps

    @property
    def underscores(self) -> bool:
        """Whether templates spell class names with underscores."""
        return self.protocol == "authors" and self.data.name in UNDERSCORED

    def unstopped(self) -> "Run":
        return self.replaced(stop_after_task=None, stop_after_round=None)

    def keyed(self) -> dict[str, Any]:
        settings = {name: v for name, v in self.settings.items() if name not in self.as_before}
        fields: dict[str, Any] = super().keyed() | {"settings": settings}
        for name in ("features", "unseen_features"):
            if fields.get(name):  # an image has the same features in either kind of cache
                fields[name] = fields[name].replaced(test_only=False)
        return fields | TEST_CROP if self.protocol == "authors" else fields

    @property
    def name(self) -> str:
        split = self.partition
        return f"{self.method}/{self.data.name}_{split.scheme}_T{split.tasks}_seed{split.seed}"

    def modules(self) -> tuple[str, ...]:
        return (self.builder, f"fedduet.methods.{self.method}")

    def output(self, results: Path) -> Path:
        return results / "runs" / self.name / self.key / "record.json"


class Models(Job):
    """Each client's final model. A record keeps no weights, so this trains its run anew."""

    builder = "fedduet.runs.saved"

    run: Run

    def inputs(self) -> list[Job]:
        return self.run.inputs()

    def output(self, results: Path) -> Path:
        return results / "models" / self.run.name / self.key / "client0.npz"
