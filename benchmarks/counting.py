"""Counting what a method asks of a GPU, on a CPU and a narrow model of ViT-B/16's depth."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import open_clip
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from fedduet.backbone.clip import Backbone
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.data.stream import class_incremental
from fedduet.federation.examples import INFERENCE_BATCH, Batch, Examples
from fedduet.pipeline.cost.counts import BATCH, Count
from fedduet.pipeline.cost.timed_run import Seconds, TimedRun, random_images

FULL_WIDTH = 64
"""ViT-B/16's widths are so many times those of the narrowest model."""
ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
PRODUCTS = {*flop_registry, ATTENTION, ATTENTION_BACKWARD}
HALF = torch.bfloat16
GATHERS = ("embedding", "index", "index_select", "gather")
"""These read no more than they write."""


def narrow_backbone(width: int) -> Backbone:
    """Both towers at `width` / FULL_WIDTH of their widths, in bfloat16."""
    vision = {"image_size": 224, "patch_size": 16, "width": 12 * width, "head_width": 12 * width}
    model = open_clip.CLIP(8 * width, vision, {"width": 8 * width, "heads": 1}, quick_gelu=True)
    model.visual.preprocess_cfg = PREPROCESS | {"size": (224, 224)}
    return Backbone(model, torch.device("cpu"), mixed_precision="always")


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _in_float32(operator: Any, args: Any, kwargs: Any) -> Any:
    """Most CPUs are far slower in 16 bits."""
    args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
    result = operator(*args, **kwargs)
    if isinstance(result, Tensor):
        return result.to(HALF)
    if operator.overloadpacket is ATTENTION:  # its second result is in float32 anyway
        return result[0].to(HALF), result[1]
    return tuple(x if x is None else x.to(HALF) for x in result)


class Counter(TorchDispatchMode):
    """`totals` are the fields of a `Count`, and `live` the bytes of the tensors made meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self.totals, self.live = np.zeros(len(Count._fields)), 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind, operations, moved = operator.overloadpacket, 0, 0
        if kind in PRODUCTS and args[0].dtype == HALF:
            result = _in_float32(operator, args, kwargs or {})
        else:
            result = operator(*args, **kwargs or {})
        if kind is ATTENTION:
            operations = sdpa_flop_count(*(x.shape for x in args[:3]))
        elif kind is ATTENTION_BACKWARD:
            operations = sdpa_backward_flop_count(*(x.shape for x in args[:4]))
        elif kind in flop_registry:
            operations = flop_registry[kind](*args, **kwargs or {}, out_val=result)
        if not (operator.is_view or kind.__name__ == "_unsafe_view"):
            moved = self._bytes(kind.__name__, list(_tensors(args)), list(_tensors([result])))
        exact = operations and args[0].dtype == torch.float32
        self.totals += Count(1, 0 if exact else operations, operations if exact else 0, moved)
        return result

    def _bytes(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
        read, written = (sum(x.nbytes for x in side) for side in (inputs, outputs))
        if name.endswith("_"):  # in place
            return read + (written or read)
        for output in outputs:
            self.live += output.nbytes
            weakref.finalize(output.untyped_storage(), self._free, output.nbytes)
        return 2 * written if name in GATHERS else read + written

    def _free(self, size: int) -> None:
        self.live -= size


class AsOnAGpu(TorchFunctionMode):
    """Takes the paths that the code takes on a GPU, and notes what each backward pass needs."""

    def __init__(self, counter: Counter) -> None:
        super().__init__()
        self._counter, self.kept = counter, 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__self__", None) is Tensor.is_cpu:
            return False
        if function in (Tensor.backward, torch.autograd.grad):
            self.kept = max(self.kept, self._counter.live)
        return function(*args, **kwargs or {})


class CountedShard(Examples):
    """Notes the last batch of each pass, since the first also sets up the optimiser."""

    counter: Counter
    noted: list[tuple[bool, np.ndarray]]
    """Whether the pass was shuffled, and the count for BATCH images."""

    def batches(self, size: int, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        for batch in super().batches(size, shuffle):
            before = self.counter.totals.copy()
            yield batch
        self.noted.append((bool(shuffle), (self.counter.totals - before) * BATCH / len(batch)))


def count(
    method: str, settings: dict[str, Any], task: int, classes: int, width: int = 1
) -> dict[str, np.ndarray]:
    """For a client in task number `task`: the count of its mean and its largest `step`, of all that
    it does `once` in the task for a batch, and of a `test` batch; and its bytes of `memory` and
    `upload`."""
    torch.manual_seed(0)
    counter, clients = Counter(), 2 if "experts" in settings and "gate_lr" in settings else 1
    *earlier, last = tasks = class_incremental(range(classes * (task + 2)), task + 2)[:-1]
    rows, trained = np.arange(2 * BATCH), [0]

    def count_parameters(optimiser: torch.optim.Optimizer, *_: object) -> None:
        trained.append(sum(p.nbytes for group in optimiser.param_groups for p in group["params"]))

    with random_images(narrow_backbone(width), len(rows), Seconds(float)) as images:
        federation = TimedRun(method, settings, images, [*tasks, last], clients).federation
        crop = federation.schedule.random_crop

        def small_shards() -> list[Examples]:
            return [Examples(images, rows[:2], rows[:2], crop) for _ in range(clients)]

        with images.backbone.float32():  # this is not counted
            images.features("image")
            for done in earlier:
                federation.learn(done, small_shards(), stop_after=1)
        shard = CountedShard(images, rows, rows % classes, crop)
        shard.counter, shard.noted, steps = counter, [], []

        def after_round(_: int) -> None:
            steps.append(
                sum((found for shuffled, found in shard.noted if shuffled), 0 * counter.totals)
            )
            shard.noted = [entry for entry in shard.noted if not entry[0]]

        with counter, AsOnAGpu(counter) as gpu, register_optimizer_step_pre_hook(count_parameters):
            federation.learn(last, [shard, *small_shards()[1:]], after_round)
            predict = federation.predictor(0, last.seen)
            batch = next(
                Examples(images, np.arange(INFERENCE_BATCH) % len(rows)).batches(INFERENCE_BATCH)
            )
            before = counter.totals.copy()
            predict(batch)
    rounds = [e["bytes_up"] for e in federation.log if (e["task"], e["round"]) == (task, 0)]
    steps = steps or [0 * before]
    return {
        "step": np.mean(steps, axis=0),
        "largest step": max(steps, key=lambda found: found[0]),
        "once": sum((found for _, found in shard.noted), 0 * before),
        "test": counter.totals - before,
        "memory": np.array(gpu.kept + max(trained)),  # with the gradients
        "upload": np.array(sum(rounds) / clients),
    }


def at_full_width(
    method: str, settings: dict[str, Any], task: int, classes: int
) -> dict[str, np.ndarray]:
    """Each count is a polynomial of degree two in the width, so three narrow models give it."""
    widths = (1, 2, 3)
    found = [count(method, settings, task, classes, width) for width in widths]
    weights = np.linalg.solve(np.vander(widths).T, np.vander([FULL_WIDTH], 3)[0])
    full = {name: np.tensordot(weights, [each[name] for each in found], 1) for name in found[0]}
    for name in ("step", "largest step", "once", "test"):
        full[name][0] = found[-1][name][0]  # the calls are the same at every width
    return full
