"""MoAFCL, FedWeIT and FedKNOW, each through its whole script in bear-zd/MoAFCL."""

import runpy
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import nnls
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.originals.ours import BATCH, CLIENTS, LOGITS, MERGE, NAMES, PER_TASK, UPLOAD, WIDTH
from benchmarks.originals.stand_ins import Bench, Finished, layers, load, their_clip
from fedduet.check.world import TASKS
from fedduet.federation.state import under, within

FEDERATION = f"--dataset cifar100 --num_users {CLIENTS} --task {len(TASKS)} --lr_decay 1e-4"
"""The decay is that of their run.sh."""


class Loader(list[tuple[Tensor, ...]]):
    domain = "test"


class Repository:
    """What the three scripts share. Batches are in order, so a prompt comes from its own images."""

    def __init__(self, run: Bench) -> None:
        self.run, self.task = run, 0
        run.without_pkg_resources()
        run.without(quadprog=SimpleNamespace(solve_qp=solve_qp))
        clip, data = import_module("clip"), import_module("utils.dataload")
        run.replace(clip, "tokenize", import_module("open_clip").tokenize)
        run.replace(clip, "load", lambda *_, **__: (their_clip(clip.model.build_model), None))
        run.replace(data, "get_data", lambda _: lambda *_: self)
        sizes = {"image_feature": WIDTH, "extract_feature": WIDTH, "hidden_size": 4 * WIDTH // 3}
        for name in ("model.clip", "model.Nets"):
            import_module(name).ADAPTER_PARAMETER["ViT-B/16"] = sizes
        for name in ("process.client", "process.WEIT", "process.FedKNOW"):
            run.replace(import_module(name), "DataLoader", partial(in_order, BATCH))
        for name in ("model.test", "process.server", "process.aggregate"):
            run.replace(import_module(name), "DataLoader", partial(in_order, 100))
        run.loss_on_the_tasks_classes()

        @run.around(import_module("utils.cliputils"), "get_similarity")
        def _(plain: Any, image: Tensor, text: Tensor) -> Tensor:
            self._cosines = F.normalize(image) @ F.normalize(text).T
            return plain(image, text)

    def get_dataloader(self, task: int) -> tuple[list[Loader], list[Loader], list[str]]:
        self.task, ours = task, self.run.ours
        parts = [
            *(ours.batches(task, client) for client in range(CLIENTS)),
            [ours.test_batch(task)],
        ]
        *train, test = (Loader((x, y, y) for x, y in batches) for batches in parts)
        return train, [test], NAMES

    def note_test(self, client: int) -> None:
        """The batch that was scored last."""
        logits = (
            self.run.ours.method.backbone.scale * self._cosines[:, : PER_TASK * (self.task + 1)]
        )
        self.run.note(LOGITS, (self.task, client), {"": logits})

    def finish_task(self) -> tuple[int, int]:
        if self.task + 1 == len(TASKS):
            raise Finished
        return 1, 1

    def script(self, name: str) -> None:
        settings = self.run.ours.settings
        lengths = f"--round {settings.rounds} --local_ep {settings.epochs}"
        self.run.command_line(f"{FEDERATION} {lengths}")
        runpy.run_path(str(self.run.folder / name), run_name="__main__")


def in_order(size: int, dataset: Any, **_: Any) -> DataLoader[Any]:
    return DataLoader(dataset, size)


def solve_qp(quadratic: Any, linear: Any, _: Any, bounds: Any) -> list[np.ndarray]:
    """As the package quadprog, for lower bounds alone."""
    root = np.linalg.cholesky(quadratic)
    return [nnls(root.T, np.linalg.solve(root, linear - quadratic @ bounds))[0] + bounds]


def script_variable(name: str) -> Any:
    """Their servers are loops at the top level of a script."""
    return getattr(sys.modules["__main__"], name)


def fedweit(run: Bench) -> None:
    """Each task gets all clients' knowledge of the one before, and every client is tested."""
    repository, rounds = Repository(run), run.ours.settings.rounds
    knowledge: dict[tuple[int, int], list[Tensor]] = {}
    parts = {"base": "sw", "sparse": "aw", "mask": "mask", "bias": "bias"}

    def weights(model: Any) -> dict[str, Tensor]:
        pairs = (("body", model.fc1), ("head", model.last))
        return {
            f"{n}.{p}": getattr(layer, theirs) for n, layer in pairs for p, theirs in parts.items()
        }

    @run.around(import_module("model.Nets").WeITAdapter, "__init__")
    def _(plain: Any, model: Any, *given: Any, **named: Any) -> None:
        plain(model, *given, **named)
        load(weights(model), run.ours.method.initial)

    @run.around(import_module("process.WEIT"), "LongLifeTrain")
    def _(plain: Any, args: Any, clip: Any, client: Any, done: int, known: Any, number: int) -> Any:
        task, round_ = divmod(done, rounds)
        if task:
            of_clients = [knowledge[task - 1, peer] for peer in range(CLIENTS)]
            known = [torch.stack(layer, dim=-1) for layer in zip(*of_clients, strict=True)]
        reply, model = plain(args, clip, client, done, known, number), client.model
        knowledge[task, number] = [layer.aw.detach().clone() for layer in (model.fc1, model.last)]
        attention = {"body.attention": model.fc1.atten, "head.attention": model.last.atten}
        run.note(UPLOAD, (task, round_, number), under("model", weights(model) | attention))
        return reply

    @run.around(import_module("model.test"), "test_img_local_all_WEIT")
    def _(plain: Any, clip: Any, clients: Any, *given: Any, **named: Any) -> Any:
        names = ("shared/body.base", "shared/head.base")
        merged = dict(zip(names, script_variable("w_glob"), strict=True))
        run.note(MERGE, (repository.task, rounds - 1), merged)
        for number, client in enumerate(clients):
            plain(clip, [client], *given, **named)
            repository.note_test(number)
        return repository.finish_task()

    repository.script("main_WEIT.py")


def fedknow(run: Bench) -> None:
    """The slips that our module lists are mended, and each task's teacher has a new optimiser."""
    repository, code = Repository(run), import_module("process.FedKNOW")

    def weights(model: Any) -> dict[str, Tensor]:
        return layers(body=model.feature_net, head=model.last)

    @run.around(import_module("model.Nets").KNOWAdapter, "__init__")
    def _(plain: Any, model: Any, *given: Any) -> None:
        plain(model, *given)
        load(weights(model), run.ours.method.initial)

    @run.around(code, "MultiClassCrossEntropy")
    def _(plain: Any, first: Tensor, second: Tensor) -> Tensor:
        student, teacher = (first, second) if first.requires_grad else (second, first)
        seen = PER_TASK * (repository.task + 1)
        return plain(student[:, :seen], teacher[:, :seen])

    @run.around(torch, "mm")
    def _(plain: Any, column: Any, references: Tensor) -> Tensor:
        return plain(column._base[None, :, -1], references)  # the last is the step's gradient

    @run.around(code, "LongLifeTrain")
    def _(plain: Any, args: Any, clip: Any, client: Any, task: int, known: Any, number: int) -> Any:
        client.model.load_state_dict(script_variable("net_glob").state_dict())
        client.pack_optimizer.state.clear()
        reply = plain(args, clip, client, task, known, number)
        run.note(UPLOAD, (task, 0, number), weights(client.model))
        if task + 1 < len(TASKS):
            teachers = under(f"client/{number}/pack", weights(client.packmodel))
            run.note("the teachers' weights", (task, number), teachers)
        return reply

    @run.around(import_module("model.test"), "test_img_local_all_KNOW")
    def _(plain: Any, clip: Any, clients: Any, *given: Any, **named: Any) -> Any:
        merged = script_variable("net_glob")
        run.note(MERGE, (repository.task, 0), weights(merged))
        plain(clip, [SimpleNamespace(model=merged)], *given, **named)
        repository.note_test(0)
        return repository.finish_task()

    repository.script("main_FedKNOW.py")


def moafcl(run: Bench) -> None:
    """The first task has our clusters, the gate has no noise, and an unchosen adapter is kept."""
    repository, ours = Repository(run), run.ours
    main, server = import_module("main"), import_module("process.server")
    clusters = [int(ours.servers[0][f"target/{client}"].argmax()) for client in range(CLIENTS)]
    kmeans = SimpleNamespace(fit=lambda _: None, labels_=clusters)
    run.replace(import_module("process.aggregate"), "KMeans", lambda **_: kmeans)
    run.replace(server, "add_laplace_noise", lambda features, **_: features)
    run.replace(server, "range", lambda _: range(ours.settings.gate_epochs))
    # Their server takes the features for 768 wide, and all shards for equally large.
    joined = SimpleNamespace(sum=np.sum, array=np.array)
    joined.stack = lambda parts: SimpleNamespace(reshape=lambda *_: np.concatenate(parts))
    run.replace(server, "np", joined)
    turns = iter(range(CLIENTS * len(TASKS)))

    def weights(adapter: Any) -> dict[str, Tensor]:
        return layers(body=adapter.input, head=adapter.output)

    @run.around(main, "train_client")
    def _(plain: Any, clip: Any, client: Any, *given: Any) -> None:
        place = (repository.task, 0, next(turns) % CLIENTS)
        if repository.task == 0:
            names = weights(client.adapter)
            load(names, dict(zip(names, ours.starts[place], strict=True)))
            load(dict(clip.MoE.gating.named_parameters()), within("gate", ours.servers[0]))
        plain(clip, client, *given)
        run.note(UPLOAD, place, weights(client.adapter))

    @run.around(main, "communicate")
    def _(plain: Any, clip: Any, clients: Any, task: int, device: Any) -> None:
        plain(clip, clients, task, device)
        merged: dict[str, Tensor] = {}
        for number, adapter in enumerate(clip.MoE.adapters):
            named = under(f"adapter/{number}", weights(adapter))
            if adapter.input.weight.isnan().any():
                load(named, run.trace[MERGE, (task - 1, 0)])
            merged |= named
        run.note(MERGE, (task, 0), merged)
        run.note("the gate's weights", (task,), under("gate", clip.MoE.gating.state_dict()))

    @run.around(main, "test_server")
    def _(plain: Any, *given: Any) -> Any:
        counts = plain(*given)
        repository.note_test(0)
        return counts

    sizes = f"--n_clients {CLIENTS} --n_adapters {ours.method.count} --n_task {len(TASKS)}"
    run.command_line(f"--dataset cifar100 --device cpu --extract_layer 11 {sizes}")
    main.main()
