"""Timing a method's real code on random images and weights, so that nothing need be downloaded."""

import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch

from fedduet.backbone.cache import read_features
from fedduet.backbone.clip import Backbone, tokenizer
from fedduet.backbone.features import write_features
from fedduet.backbone.fetch import hub_file
from fedduet.backbone.jobs import CONFIG, AnyWeights, DemoWeights, Pruned, Student
from fedduet.backbone.pretrain import ARCHITECTURE, PREPROCESS
from fedduet.core.errors import UserError
from fedduet.core.identity import UserCode
from fedduet.data.source import Entry, png
from fedduet.data.store import Store, write_store
from fedduet.data.stream import Classes, Task
from fedduet.federation.examples import INFERENCE_BATCH, Batch, Examples, Images
from fedduet.federation.loop import Federation
from fedduet.federation.method import Setup
from fedduet.plugins.own_methods import import_method

Seconds = defaultdict[str, float]


def now() -> float:
    """The time when the work that is queued on a GPU is done."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def timed(seconds: Seconds, name: str) -> Iterator[None]:
    started = now()
    yield
    seconds[name] += now() - started


def random_model(weights: AnyWeights) -> Any:
    """The backbone's architecture. A compressed one counts as whole."""
    if isinstance(weights, Pruned | Student):
        return random_model(weights.whole)
    if isinstance(weights, DemoWeights):
        model = open_clip.CLIP(**ARCHITECTURE)
        model.visual.preprocess_cfg = PREPROCESS
        return model
    scheme = weights.source.partition(":")[0]
    name = weights.source if scheme == "local-dir" else scheme
    try:
        if scheme == "hf-hub":
            name = f"local-dir:{hub_file(weights.source, CONFIG).parent}"
        elif scheme == "local-dir" and (file := Path(name.partition(":")[2])).is_file():
            name = f"local-dir:{file.parent}"
        return open_clip.create_model(name, load_weights=False)
    except (RuntimeError, OSError, ValueError) as error:
        raise UserError(f"cannot build the backbone {weights.source}: {error}") from error


def class_names(count: int) -> list[str]:
    """The longest has 3 tokens as in CIFAR-100, or above 200 classes 5 as in DomainNet."""
    longest = 3 if count <= 200 else 5
    lengths = {name: len(tokenizer().encode(name)) for name in open_clip.IMAGENET_CLASSNAMES}
    fitting = [name for name, length in lengths.items() if length <= longest]
    return list(islice(cycle([max(fitting, key=lengths.__getitem__), *fitting]), count))


@contextmanager
def random_images(backbone: Backbone, count: int, seconds: Seconds) -> Iterator[Images]:
    """Noise at CIFAR's size. Its features are cached on first use, as `seconds["features"]`."""
    noise = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    entries = [Entry(str(row), 0, partial(png, image)) for row, image in enumerate(noise)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "manifest.json")
        write_store(path, entries, [], classes=["noise"])
        store, manifest = Store(path), Path(folder, "features.json")

        def features(name: str) -> np.ndarray:
            if not manifest.exists():
                with timed(seconds, "features"):
                    write_features(manifest, store, backbone)
            return read_features(manifest, name)

        yield Images(store, backbone, features)


class TimedShard(Examples):
    """Notes the time of whole passes: `steps` if they are shuffled, and else `passes`."""

    seconds: Seconds

    def batches(self, size: int, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        with timed(self.seconds, "steps" if shuffle else "passes"):
            yield from super().batches(size, shuffle)


class TimedRun:
    """A federation whose clients share `images` evenly, for `tasks`."""

    def __init__(
        self,
        method: str,
        settings: Mapping[str, Any],
        images: Images,
        tasks: list[Task],
        clients: int,
        user_code: UserCode | None = None,
    ) -> None:
        module = import_method(method, user_code)
        self.images, validated, backbone = images, module.Settings(**settings), images.backbone
        backbone.model.requires_grad_(False)  # a method that was timed earlier may have unfrozen it
        anchors = 0.02 * torch.randn(validated.anchor_count() or 0, backbone.text_width)
        names = class_names(len(tasks[-1].seen))
        setup = Setup(backbone, names, clients, len(tasks), anchors, tasks[0].stream)
        self.federation = Federation(module.METHOD, validated, setup, seed=0)

    def learn(self, task: Task, rounds_done: int = 0) -> list[Seconds]:
        """The `steps`, `passes` and `rest` of each round, and last of what follows the rounds."""
        shards, rows = [], np.arange(len(self.images.store))
        augment = self.federation.schedule.random_crop
        for part in np.array_split(rows, len(self.federation.clients)):
            shards.append(TimedShard(self.images, part, part % len(task.classes), augment))
        phases: list[Seconds] = []
        starts: list[float] = []

        def next_phase(*_: int) -> None:
            starts.append(now())
            phases.append(defaultdict(float))
            for shard in shards:
                shard.seconds = phases[-1]

        next_phase()
        self.federation.learn(task, shards, next_phase, rounds_done)
        next_phase()
        for phase, length in zip(phases, np.diff(starts).tolist(), strict=False):
            phase["rest"] = length - phase["steps"] - phase["passes"]
        return phases[:-1]

    def test(self, classes: Classes) -> Seconds:
        """The time to make a client's `predictor`, and for its `predictions` on all the images."""
        seconds: Seconds = defaultdict(float)
        with timed(seconds, "predictor"):
            predict = self.federation.predictor(0, classes)
        with timed(seconds, "predictions"):
            stream = Examples(self.images, np.arange(len(self.images.store)))
            for batch in stream.batches(INFERENCE_BATCH):
                predict(batch)
        return seconds

    def state_bytes(self) -> tuple[int, int]:
        """What a checkpoint holds for all clients together, and for each on its own."""
        server, *clients = (self.federation.server, *self.federation.clients)
        holders = Counter(id(value) for state in clients for value in state.values())
        sizes = {
            id(value): value.nbytes for state in (server, *clients) for value in state.values()
        }
        private = sum(size for identity, size in sizes.items() if holders[identity] == 1)
        return sum(sizes.values()) - private, private // len(clients)
