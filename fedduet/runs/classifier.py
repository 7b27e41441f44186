"""Applying a saved client's model to image files."""

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fedduet.backbone.cache import read_features
from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device
from fedduet.backbone.features import write_features
from fedduet.backbone.jobs import CONFIG
from fedduet.core.errors import UserError
from fedduet.core.seeds import derive
from fedduet.core.source_code import METHODS
from fedduet.data.depth import white_level
from fedduet.data.source import PHOTO_SIDE, Entry, png
from fedduet.data.store import Store, write_store
from fedduet.federation.examples import INFERENCE_BATCH, Batch, Examples, Images
from fedduet.federation.loop import Federation
from fedduet.federation.method import Setup
from fedduet.plugins.own_methods import import_method
from fedduet.plugins.registry import Methods
from fedduet.runs import plain_clip
from fedduet.runs.old_models import migrate
from fedduet.runs.saved import BACKBONE, SavedClient


class Guess(NamedTuple):
    path: Path
    label: str
    probability: float


class Classifier:
    """One client after the last task. It chooses among all the `classes` that it has seen."""

    def __init__(self, path: Path, own_methods: Iterable[Path] = ()) -> None:
        saved = SavedClient.read(path)
        facts, folder = saved.facts, path.with_name(BACKBONE)
        if not (folder / CONFIG).exists():
            raise UserError(f"{folder} is missing. Keep it beside {path.name}.")
        methods, name = Methods(own_methods), facts["method"]
        if name in methods.names or f"{METHODS}.{name}" not in sys.modules:
            methods.declaration(name)  # refuses an unknown or faulty one
        module = import_method(name, methods.user_code(name))
        self._white = facts.get("white")
        self._features = module.ABOUT.features
        self._backbone = Backbone.load(folder, choose_device())
        migrate(saved, self._backbone)
        setup = Setup(
            backbone=self._backbone,
            classes=facts["classes"],
            clients=facts["clients"],
            tasks=facts["tasks"],
            anchors=saved.anchors,
            stream=facts["stream"],
            templates=facts.get("template", ()),
            underscores=facts.get("underscores", False),
        )
        settings = module.Settings(**facts["settings"])
        federation = Federation(module.METHOD, settings, setup, facts["seed"])
        federation.clients[0], federation.deployed[0] = saved.state, saved.message
        self._predict = federation.predictor(0, tuple(facts["seen"]))
        self._method, self._config = federation.method, json.loads((folder / CONFIG).read_bytes())
        self.classes: list[str] = [facts["classes"][number] for number in facts["seen"]]

    def predict(self, paths: Iterable[Path | str]) -> list[Guess]:
        """The files are prepared exactly as an own dataset's are."""
        if not (files := [Path(path).expanduser() for path in paths]):
            return []
        with self._batches([Entry(str(file), 0, file.read_bytes) for file in files]) as batches:
            logits = torch.cat([self._predict(batch).logits for batch in batches])
        probabilities, numbers = logits.softmax(dim=1).max(dim=1)
        labels = [self.classes[number] for number in numbers.tolist()]
        return list(map(Guess, files, labels, probabilities.tolist()))

    def to_open_clip(self, folder: Path | str) -> None:
        """Write the trained towers for `open_clip.create_model("local-dir:FOLDER")`.

        It is refused unless that model gives the same logits as this one, on a few random images.
        """
        noise = derive("probe").integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
        probes = [Entry("probe", 0, partial(png, pixels)) for pixels in noise]
        with self._batches(probes) as batches:
            batch = next(batches)
            found = batch.pixels, self._predict(batch).logits
        target = Path(folder).expanduser()
        plain_clip.write(target, self._method, self.classes, self._config, *found)

    @contextmanager
    def _batches(self, entries: list[Entry]) -> Iterator[Iterator[Batch]]:
        with tempfile.TemporaryDirectory() as folder:
            manifest, features = Path(folder, "manifest.json"), Path(folder, "features.json")
            contents = ((entry.name, entry.load()) for entry in entries)
            white = self._white or white_level(contents, "its values to a range such as 0 to 1")
            how: dict[str, Any] = {"side": PHOTO_SIDE, "upright": True, "white": white}
            write_store(manifest, entries, [], classes=[], **how)
            images = Images(Store(manifest), self._backbone, partial(read_features, features))
            if self._features:
                write_features(features, images.store, self._backbone)
            yield Examples(images, np.arange(len(entries))).batches(INFERENCE_BATCH)
