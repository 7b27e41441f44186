"""What lets the originals run on a CPU, on our tiny model, and without their other packages."""

import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU
from packaging import version
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks.originals.ours import PER_TASK, WIDTH, Ours, Trace, scripted, small_clip


class Finished(Exception):
    """Ends one of their scripts once its last task has been tested."""


class OnCpuInFloat32(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in (Tensor.cuda, Tensor.half):
            return args[0].clone()
        if function is Tensor.type and "cuda" in str(args[1:]):
            return args[0].float()
        if function is Tensor.to and args[1:] and isinstance(args[1], str | int | torch.device):
            args = (args[0], "cpu", *args[2:])
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


class Bench:
    """One run of an original. All that it replaces is put back afterwards."""

    def __init__(self, ours: Ours, folder: Path, stack: ExitStack) -> None:
        self.ours, self.folder, self._stack = ours, folder, stack
        self.trace: Trace = {}

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._stack.enter_context(patch.object(owner, name, value, create=True))

    def around(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """Decorates a function that is called in place of `name`, with the original first."""
        original = getattr(owner, name)

        def install(wrapper: Callable[..., Any]) -> None:
            self.replace(owner, name, lambda *given, **named: wrapper(original, *given, **named))

        return install

    def without(self, *modules: str, **stand_ins: Any) -> None:
        """Modules that only their data, logs or downloads need."""
        for name, module in ({name: MagicMock() for name in modules} | stand_ins).items():
            self._stack.callback(_put_back, name, sys.modules.get(name))
            sys.modules[name] = module

    def without_pkg_resources(self) -> None:
        """OpenAI's `clip` package compares versions through it."""
        self.without(pkg_resources=SimpleNamespace(packaging=SimpleNamespace(version=version)))

    def command_line(self, words: str) -> None:
        self.replace(sys, "argv", ["original", *words.split()])

    def loss_on_the_tasks_classes(self) -> None:
        @self.around(F, "cross_entropy")
        def _(plain: Any, logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
            first = int(labels[0]) // PER_TASK * PER_TASK
            return plain(logits[:, first : first + PER_TASK], labels - first, **options)

    def note(self, what: str, place: tuple[int, ...], values: Mapping[str, Tensor]) -> None:
        self.trace[what, place] = {name: value.detach().clone() for name, value in values.items()}


def _put_back(name: str, module: Any) -> None:
    sys.modules.pop(name, None)
    if module:
        sys.modules[name] = module


@contextmanager
def bench(ours: Ours, folder: Path) -> Iterator[Bench]:
    """Their modules are imported from `folder`, and their files go to a temporary one."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        (scratch / "save").mkdir(parents=True)
        for context in (
            chdir(scratch),
            patch.dict(os.environ),
            patch.object(sys, "path", [str(folder), *sys.path]),
            patch.object(sys, "dont_write_bytecode", True),
            patch.object(logging, "basicConfig"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            scripted(ours.drops),
            OnCpuInFloat32(),
            suppress(Finished),
        ):
            stack.enter_context(context)
        stack.callback(_forget_modules, folder)
        yield Bench(ours, folder, stack)


def _forget_modules(folder: Path) -> None:
    """Several of the repositories have a `utils` or a `clip`."""
    theirs = [
        name
        for name, module in sys.modules.items()
        if str(folder) in str([vars(module).get(key) for key in ("__file__", "__path__")])
    ]
    for name in theirs:
        del sys.modules[name]


def their_clip(build_model: Callable[..., Any], *more: Any) -> Any:
    """Our tiny model in a copy of OpenAI's code, which rounds the weights to 16 bits at first."""
    model = build_model(small_clip().state_dict(), *more).float()
    model.load_state_dict(small_clip().state_dict())
    return model


def use_clips_tower(run: Bench, module: Any, prompts: str, **options: Any) -> None:
    """Their ViT gets our tiny image tower's size and weights, and their prompts its width."""
    import timm.models

    visual, plain = small_clip().visual, getattr(module, prompts)
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": WIDTH, "depth": 12, "num_heads": 1}
    vit = module.VisionTransformer(**sizes, **options)
    vit.patch_embed.proj, vit.pos_drop, vit.norm = visual.conv1, visual.ln_pre, visual.ln_post
    vit.cls_token.data[0, 0] = visual.class_embedding.data
    vit.pos_embed.data[0] = visual.positional_embedding.data
    for theirs, ours in zip(vit.blocks, visual.transformer.resblocks, strict=True):
        theirs.norm1, theirs.norm2, theirs.attn.proj = ours.ln_1, ours.ln_2, ours.attn.out_proj
        theirs.attn.qkv.weight = ours.attn.in_proj_weight
        theirs.attn.qkv.bias = ours.attn.in_proj_bias
        theirs.mlp.fc1, theirs.mlp.act, theirs.mlp.fc2 = ours.mlp.c_fc, QuickGELU(), ours.mlp.c_proj
    download = MagicMock()
    download.return_value.state_dict = lambda: vit.state_dict() | {"head.weight": 0, "head.bias": 0}
    for name in ("vit_base_patch16_224", "vit_base_patch16_224_in21k"):
        run.replace(timm.models, name, download)
    run.replace(module, "VisionTransformer", lambda **_: vit)
    run.replace(module, prompts, lambda _, *given, **named: plain(WIDTH, *given, WIDTH, **named))


@torch.no_grad()
def first_head(ours: Ours, rows: int) -> nn.Linear:
    """Row i is the start of our head for class i, and the classes repeat to fill the rows."""
    classes = tuple(range(len(ours.method.setup.classes)))
    first, head = ours.method.first_weights(ours.method.template(classes)), nn.Linear(WIDTH, rows)
    head.weight.copy_(first[torch.arange(rows) % len(first)])
    head.bias.zero_()
    return head


def load(theirs: dict[str, Tensor], ours: dict[str, Tensor]) -> None:
    """Give their parameters our values."""
    for name, parameter in theirs.items():
        parameter.data = ours[name].detach().clone()


def layers(**modules: nn.Module) -> dict[str, Tensor]:
    """Their parameters under our names."""
    return {
        f"{n}.{part}": p for n, layer in modules.items() for part, p in layer.named_parameters()
    }
