"""The configuration: a preset from workflow/presets, and the user's keys on top of it."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
)

from fedduet.config.fields import (
    Boards,
    Choices,
    ClassOrder,
    Count,
    Few,
    Paths,
    Precision,
    Seed,
    Template,
)
from fedduet.config.presets import presets
from fedduet.config.spelling import respelt, tidied
from fedduet.config.studies import Experiment, Tuning
from fedduet.config.yaml_files import read_yaml
from fedduet.core.compute import Compute
from fedduet.core.errors import UserError, unknown
from fedduet.core.names import slug
from fedduet.core.values import Value
from fedduet.data.jobs import Sample, Scheme
from fedduet.data.protocol import ProtocolName
from fedduet.data.rows import DataOptions, dataset_label
from fedduet.data.schedules import ScheduleName
from fedduet.federation.counts import Protocol
from fedduet.plugins.registry import Methods

V = TypeVar("V", bound=Value)
NESTED: dict[str, type[Value]] = {
    "data_options": DataOptions,
    "experiments": Experiment,
    "tuning": Tuning,
}


class OwnMethods(Value):
    """These are read first, since other keys name their methods."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    own_methods: Paths = Field([])
    """Python files or packages, each of which adds the method that it is named after."""


class Config(OwnMethods):
    """fedduet's configuration. The preset supplies every key that is left out."""

    preset: str = "demo"
    """demo, quick, paper, or another file in workflow/presets."""
    backbone: str = "ViT-B-16-quickgelu:openai"
    """An open_clip NAME:TAG, hf-hub:ID[@REVISION], local-dir:FOLDER, a checkpoint file, or demo."""
    archives: Path | None = None
    """A folder searched recursively for the official file names before any download."""
    store: Path | None = None
    """A folder, such as scratch space, for all that can be built again. null: results/store."""
    verify: bool = True
    """false accepts archives that are not the official ones, and marks the results."""
    train_per_class: Count | None = None
    """Keep only so many training images of each class."""
    test_per_class: Count | None = None
    """Keep only so many test images of each class."""
    sample: Sample = "random"
    """Which those are: a fixed random sample, or the first by file name."""
    validation: float = Field(0, ge=0, lt=1)
    """A share of the training images, held out and scored in place of the test set."""
    methods: Choices[str] | None = None
    """The rows of a table, each METHOD or METHOD:VARIANT. null: the table's own."""
    datasets: Choices[str] | None = None
    """Names, folders or CSV files. A table takes those of its kind of stream. null: its own."""
    data_options: dict[str, DataOptions] = Field({})
    """By an own dataset's name: what settles how it is read."""
    partitions: Choices[Scheme] | None = None
    """iid, beta and a Dirichlet β, classes and a number, or sites. null: the table's own."""
    schedule: ScheduleName = "together"
    """When the clients meet the tasks of a class-incremental stream."""
    tasks: Choices[Few] | None = None
    """Numbers of tasks. null: the table's own."""
    class_order: ClassOrder = None
    """A seed, a list of class numbers, or a file with one. null: the dataset's usual order."""
    initial_classes: Count | None = None
    """The classes in the first task. The other tasks share the rest. null: equal tasks."""
    protocol: ProtocolName = "standard"
    """authors: the texts, cropped test images and capped split of the Fed-Duet authors' code."""
    template: Choices[Template] | None = None
    """A text with {} for the class name, or several to average. null: each method's own."""
    seeds: Choices[Seed] = Field([42, 2005, 2026])
    """Each cell is the mean over these."""
    clients: Few = 5
    """The number of clients."""
    rounds: Few = 10
    """Rounds per task."""
    stop_after_task: Few | None = None
    """End each run after this task, from 1. It is then a result of its own."""
    stop_after_round: Few | None = None
    """End it after this round of that task, or of the first."""
    participation: float = Field(1, gt=0, le=1)
    """The share of the clients that takes part in a round."""
    random_crop: bool = False
    """Train on random resized crops, which turns feature caching off."""
    optimisers: Literal["paper", "original"] = "paper"
    """paper: Adam at 3e-5 with batch 16 for the paper's methods. original: each method's own."""
    evaluation: Protocol = "dealt"
    """How test images are shared among clients with private state."""
    student_data: str = "domainnet"
    """The name, folder or CSV file of the dataset on which Table 9's backbone is distilled."""
    student_steps: Count = 20_000
    """The steps of that distillation, each on 16 images and 32 texts."""
    settings: dict[str, dict[str, Any]] = Field({})
    """Settings by METHOD or METHOD:VARIANT. `fedduet methods` lists them."""
    experiments: dict[str, Experiment] = Field({})
    """Tables and plots of your own, by name."""
    tuning: Tuning = Tuning()
    ours: str | None = None
    """Your METHOD or METHOD:VARIANT. Tables emphasise it, and test it against each rival."""
    comparison_note: Literal["caption", "comment"] = "caption"
    """Where a table says how it differs from the Fed-Duet paper's protocol."""
    track: Boards = Field([])
    """Show losses and accuracy by round in tensorboard, wandb or both."""
    mixed_precision: Precision = True
    """Run the towers in bfloat16 on a GPU (float16 if it lacks that). always: on a CPU too."""
    compile: bool = False
    """Pass the towers' blocks through torch.compile."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    threads: Few = 4
    """CPU threads per job."""
    runs_per_gpu: int | None = Field(None, ge=1, le=16)
    """How many runs share a GPU. null: up to four, by the card's memory and the method's need."""
    time_limit: Count = 1440
    """The most minutes that a SLURM job asks for. A run that needs more goes on in a new one."""

    def options_for(self, dataset: Path) -> DataOptions:
        wanted = slug(dataset_label(dataset))
        named = self.data_options.items()
        return next((v for k, v in named if wanted in (slug(k), slug(Path(k).stem))), DataOptions())

    def compute(self) -> Compute:
        """On this machine."""
        threads = min(self.threads, os.cpu_count() or 1)
        return Compute(self.device, threads, self.compile, track=tuple(self.track))


def validated(kind: type[V], values: Mapping[str, Any], where: str) -> V:
    """`kind(**values)`, with every fault reported by key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            key = ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden":
                *outer, inner = map(str, fault["loc"])
                within = NESTED.get(outer[0], kind) if outer else kind
                message = unknown("key", inner, within.model_fields)
                faults.append(f"{'.'.join(outer)}: {message}" if outer else message)
            else:
                message = fault["msg"].removeprefix("Value error, ")
                given = reprlib.repr(fault["input"])
                faults.append(f"{key} is {given}: {message}." if key else f"{message}.")
        raise UserError(f"{where}: " + "\n".join(faults)) from error


def read_preset(name: str) -> dict[str, Any]:
    if name not in (known := presets()):
        raise UserError(unknown("preset", name, known))
    return read_yaml(known[name])


def own_method_files(given: Mapping[str, Any]) -> list[Path]:
    given = tidied(given)
    files = (tidied(read_preset(_preset_name(given))) | given).get("own_methods")
    return validated(OwnMethods, {"own_methods": files}, "configuration").own_methods


def load_config(given: Mapping[str, Any], methods: Methods | None = None) -> Config:
    """The preset's keys, replaced by those `given`.

    The result's `settings` are the user's alone: a variant stands between them and the preset's.
    """
    methods = methods or Methods(own_method_files(given))
    given = respelt(given, methods)
    preset = respelt(read_preset(_preset_name(given)), methods)
    return validated(Config, preset | given, "configuration")


def _preset_name(given: Mapping[str, Any]) -> str:
    return str(given.get("preset", Config().preset))
