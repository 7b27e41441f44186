"""What a method declares about itself. Planning reads this, so it must not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedduet.core.values import Value
from fedduet.data.protocol import AUTHORS_TEMPLATE

Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Optimiser = Literal["adam", "adamw", "sgd"]


@dataclass(frozen=True)
class Between:
    """A range to search, evenly in the logarithm. Whole bounds give whole numbers."""

    low: float
    high: float


@dataclass(frozen=True)
class About:
    label: str
    """The method's name in tables."""
    features: bool = False
    """It reads the frozen image tower's features, so they are cached for it."""
    personal: bool = False
    """Clients have models of their own. The evaluator finds that out, and this only saves it the
    attempt to score all clients at once, and improves estimates of time."""
    batch_dependent: bool = False
    """A prediction depends on the other images of the test batch."""
    inspected: bool = False
    """Its runs also keep scores after each round of the first task, and final test features."""
    reference: bool = False
    """Its row stands below the rule, and is left out of the bolding."""
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Named groups of settings, chosen as `method:variant`."""
    files: Sequence[str] = ()
    """Data files that it reads, relative to its own file. An edit to one repeats its runs."""
    template: bool = True
    """It reads the `template` key, through `Method.template`."""
    variant_labels: Mapping[str, str] = field(default_factory=dict)
    """How tables name a variant, if not by its name."""
    search: Mapping[str, Between | Sequence[Any]] = field(default_factory=dict)
    """What `fedduet tune` varies: for each setting, a range or a list of values."""
    open_vocabulary: bool = False
    """Its predictor knows a class by its name alone, so it can be tested on unseen classes."""
    runs_tower: bool = False
    """Although it reads `features`, it also runs the image tower, and so takes as long."""
    authors_template: str = AUTHORS_TEMPLATE
    """Its template under `protocol: authors`."""


@dataclass(frozen=True)
class AsBefore:
    """Marks a setting that was added later: `gamma: Annotated[float, AsBefore(0)] = 0`.

    At this value the method computes what it did before, so the setting stays out of the key.
    """

    value: Any


class Schedule(NamedTuple):
    """The settings that the loop reads. A method's `Settings` may declare any of them."""

    rounds: int | None = None
    participation: float = 1
    random_crop: bool = False


class MethodSettings(Value):
    """All of a method's settings are in its run key, so it declares only those that it reads."""

    paper_optimiser: ClassVar[Mapping[str, Any]] = {}
    """The values that `optimisers: paper` puts in place of the defaults of the paper's methods."""

    def loop_schedule(self) -> Schedule:
        return Schedule(**{name: value for name, value in self if name in Schedule._fields})

    def as_before(self) -> tuple[str, ...]:
        """The added settings that stand at the value which changes nothing."""
        fields = type(self).model_fields
        return tuple(n for n, value in self if AsBefore(value) in fields[n].metadata)

    def has_head(self) -> bool:
        """Whether these settings give an `open_vocabulary` method weights for each class."""
        return False

    def anchor_count(self) -> int | None:
        """How many K-means anchors the method needs, if any."""
        return None


class TrainSettings(MethodSettings):
    """Local training by gradients. A subclass restates the defaults where its original differs."""

    rounds: PositiveInt = 10
    participation: float = Field(1, gt=0, le=1)
    """The share of the clients with images that takes part in a round."""
    random_crop: bool = False
    """Train on random resized crops (scale 0.9 to 1), which turns feature caching off."""
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 16
    optimiser: Optimiser = "adam"
    lr: PositiveFloat = 3e-5
    weight_decay: NonNegativeFloat = 0
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """Adam's betas. The first is also SGD's momentum."""
    eps: PositiveFloat = 1e-8
    warmup_steps: NonNegativeInt | None = None
    """Linear warm-up, for a quarter of the round at most, then cosine decay. None: constant."""
    clip_norm: PositiveFloat | None = None

    paper_optimiser: ClassVar[Mapping[str, Any]] = {
        "optimiser": "adam",
        "lr": 3e-5,
        "batch_size": 16,
        "weight_decay": 0,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
    }
