"""FedCLIP, through its whole script in microsoft/PersonalizedFL."""

import runpy
from collections.abc import Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.originals.ours import CLIENTS, LOGITS, MERGE, NAMES, PER_TASK, UPLOAD, small_clip
from benchmarks.originals.stand_ins import Bench, Finished, load
from fedduet.check.world import TASKS


def fedclip(run: Bench) -> None:
    """It has no tasks, so its loaders move on to the next as its rounds pass. Its client 0 is held
    out, and the others are ours. Each round begins with an optimiser for each."""
    ours = run.ours
    optimised: list[dict[str, Tensor]] = []
    clip = SimpleNamespace(load=lambda *_, **__: (small_clip(), None), tokenize=open_clip.tokenize)
    run.without(clip=clip)
    data = import_module("utils.prepare_data_dg_clip")
    run.replace(data.datasets, "ImageFolder", lambda *_, **__: SimpleNamespace(classes=NAMES))
    texts = data.ImageTextData("", "", None)

    def now() -> tuple[int, int]:
        return divmod(max(0, len(optimised) - 1) // (CLIENTS + 1), ours.settings.rounds)

    class Loader:
        def __init__(self, client: int | None = None) -> None:
            self.client = client

        def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
            task, client = now()[0], self.client
            batches = [ours.test_batch(task)] if client is None else ours.batches(task, client)
            return ((pixels, texts.text[labels], labels) for pixels, labels in batches)

    def loaders(args: Any, model: Any) -> tuple[list[Loader], ...]:
        model.setselflabel(texts.labels)
        tests = [Loader()] * (CLIENTS + 1)
        return [Loader(), *map(Loader, range(CLIENTS))], tests, tests

    run.replace(data, "get_data", lambda _: loaders)

    @run.around(torch.optim, "Adam")
    def _(plain: Any, **options: Any) -> Any:
        optimiser, client = plain(**options), len(optimised) % (CLIENTS + 1) - 1
        names = ("0.weight", "0.bias", "2.weight", "2.bias")
        weights = dict(zip(names, optimiser.param_groups[0]["params"], strict=True))
        if len(optimised) <= CLIENTS:
            load(weights, ours.servers[0])
        elif client == -1:
            run.note(MERGE, now(), optimised[-1])
        optimised.append(weights)
        if now()[0] == len(TASKS):
            raise Finished
        optimiser.register_step_post_hook(lambda *_: run.note(UPLOAD, (*now(), client), weights))
        return optimiser

    @run.around(import_module("utils.clip_util"), "get_similarity")
    def _(plain: Any, image: Tensor, text: Tensor) -> Tensor:
        """The last call of a task tests the last client."""
        task = now()[0]
        cosines = F.normalize(image) @ F.normalize(text[: PER_TASK * (task + 1)]).T
        run.note(LOGITS, (task, CLIENTS - 1), {"": ours.method.backbone.scale * cosines})
        return plain(image, text)

    run.command_line("")
    runpy.run_path(str(run.folder / "methods" / "fed_at_clip.py"), run_name="__main__")
