"""Table 9's student: a backbone with fewer blocks, which learns the whole one's features.

As in the Fed-Duet authors' code, towers of 12 blocks lose blocks 3, 5, 7 and 9. Their distillation
is not released, so this one is ours. Each block learns the tokens that the whole tower has at the
same place, and each tower learns the whole one's feature. No label is read.
"""

import copy
import json
import logging
import time
from pathlib import Path

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedduet.backbone.clip import Backbone, tokenizer
from fedduet.backbone.device import choose_device
from fedduet.backbone.fetch import save
from fedduet.backbone.jobs import Student
from fedduet.backbone.pixels import Pixels
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import Damaged, UserError
from fedduet.core.files import Format
from fedduet.core.seeds import derive
from fedduet.data.store import Store

log = logging.getLogger(__name__)
FIRST_DROPPED = 3
TEXTS_PER_STEP = 32
LEARNING_RATE = 2e-4
SHRINKING = (1, 2, 4, 7)
"""A batch loses detail by one of these factors, since Table 9's datasets have small images."""
SAVE_SECONDS = 120
FORMAT = Format("fedduet-distillation", 1)


def kept_blocks(depth: int) -> list[int]:
    dropped = range(FIRST_DROPPED, depth - 1, 2)
    if not dropped:
        raise UserError(f"a tower of {depth} blocks is too shallow for a student, which needs 5.")
    return [block for block in range(depth) if block not in dropped]


class Tower(nn.Module):
    """A student's blocks beside the whole tower's. The first ones are equal, and stay frozen."""

    def __init__(self, whole: nn.ModuleList) -> None:
        super().__init__()
        kept = kept_blocks(len(whole))
        self.shared = list(whole[: FIRST_DROPPED - 1])
        starts = kept[len(self.shared) :]
        ends = [*starts[1:], len(whole)]
        self.replaced = [list(whole[start:end]) for start, end in zip(starts, ends, strict=True)]
        self.trained = nn.ModuleList(copy.deepcopy(whole[start]) for start in starts)
        self.trained.requires_grad_(True)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> list[tuple[Tensor, Tensor]]:
        """The student's tokens [B, L, W] after each trained block, with those of the whole."""
        for block in self.shared:
            x = block(x, attn_mask=mask)
        pairs, target = [], x
        for trained, replaced in zip(self.trained, self.replaced, strict=True):
            x = trained(x, attn_mask=mask)
            for block in replaced:
                target = block(target, attn_mask=mask)
            pairs.append((x.float(), target.float()))
        return pairs

    def blocks(self) -> nn.ModuleList:
        return nn.ModuleList([*self.shared, *self.trained])


def distance(ours: Tensor, target: Tensor) -> Tensor:
    """The squared error of each vector, relative to its target's length."""
    return (ours - target).square().sum(dim=-1) / target.square().sum(dim=-1)


class Distillation(nn.Module):
    def __init__(self, whole: Backbone, store: Store) -> None:
        super().__init__()
        self.whole, self.store, self.pixels = whole, store, Pixels(store, whole)
        self.image = Tower(whole.model.visual.transformer.resblocks)
        self.text = Tower(whole.model.transformer.resblocks)
        self.rows = np.flatnonzero(~store.is_test)
        words = (token.removesuffix("</w>") for token in tokenizer().encoder if "</w>" in token)
        self.words = [word for word in words if word.isascii() and word.isalpha()]

    def image_loss(self, rng: np.random.Generator) -> Tensor:
        rows = rng.choice(self.rows, Student.images_per_step)
        pixels = self.pixels.finish(self.pixels.load(rows.tolist(), crop=rng))
        size = pixels.shape[2:]
        factor = int(rng.choice(SHRINKING))
        smaller = [max(side // factor, min(side, 32)) for side in size]
        pixels = F.interpolate(pixels, smaller, mode="bicubic", antialias=True)
        pixels = F.interpolate(pixels, size, mode="bicubic")
        with self._autocast():
            pairs = self.image(self.whole.image_tokens(pixels).float())
        errors = torch.stack([distance(ours, target) for ours, target in pairs])
        last_norm = self.whole.model.visual.ln_post
        features = [self.whole.project(last_norm(tokens[:, 0])) for tokens in pairs[-1]]
        return errors.mean() + errors[:, :, 0].mean() + distance(*features).mean()

    def text_loss(self, rng: np.random.Generator) -> Tensor:
        model, device = self.whole.model, self.whole.device
        ids = tokenizer()([self._text(rng) for _ in range(TEXTS_PER_STEP)], model.context_length)
        ends = ids.argmax(dim=1)
        length = int(ends.max()) + 1
        ids, ends = ids[:, :length].to(device), ends.to(device)
        x = model.token_embedding(ids) + model.positional_embedding[:length]
        with self._autocast():
            pairs = self.text(x, model.attn_mask[:length, :length])
        errors = torch.stack([distance(ours, target) for ours, target in pairs])
        is_text = torch.arange(length, device=device) <= ends[:, None]
        of_tokens = (errors.mean(dim=0) * is_text).sum() / is_text.sum()
        texts = torch.arange(len(ids), device=device)
        features = [self.whole.project_text(tokens[texts, ends]) for tokens in pairs[-1]]
        return of_tokens + errors[:, texts, ends].mean() + distance(*features).mean()

    def _text(self, rng: np.random.Generator) -> str:
        """A class name of the dataset, or else common words, so that new names are read too."""
        if rng.random() < 0.25:
            name = self.store.classes[rng.integers(len(self.store.classes))]
        else:  # the tokenizer lists its most frequent words first
            places = rng.random(rng.integers(1, 3)) ** 2 * len(self.words)
            name = " ".join(self.words[int(place)] for place in places)
        templates = open_clip.OPENAI_IMAGENET_TEMPLATES
        return templates[rng.integers(len(templates))](name)

    def _autocast(self) -> torch.autocast:
        """A GPU without bfloat16 distils in float32, since float16 would need a loss scale."""
        enabled = self.whole.precision == torch.bfloat16
        return torch.autocast(self.whole.device.type, torch.bfloat16, enabled)


def build(job: Student, results: Path, compute: Compute = AUTO) -> None:
    source, folder = job.whole.output(results), job.output(results).parent
    whole = Backbone.load(source.parent, choose_device(compute), job.precision)
    student = Distillation(whole, Store(job.data.output(results)))
    checkpoint = folder / "checkpoint.npz"
    _train(student, job.steps, checkpoint)

    model, config = whole.model, json.loads(source.read_bytes())["model_cfg"]
    model.visual.transformer.resblocks = student.image.blocks()
    model.transformer.resblocks = student.text.blocks()
    config["vision_cfg"]["layers"] = len(model.visual.transformer.resblocks)
    config["text_cfg"]["layers"] = len(model.transformer.resblocks)
    save(folder, model.cpu(), config, model.visual.preprocess_cfg)
    checkpoint.unlink(missing_ok=True)


def _train(student: Distillation, steps: int, checkpoint: Path) -> None:
    """The rate rises over the first twentieth of the steps, and then falls to zero."""
    optimiser = torch.optim.Adam(student.parameters(), betas=(0.9, 0.98), fused=True)
    first = _resume(optimiser, checkpoint) if checkpoint.exists() else 0
    due = time.monotonic() + SAVE_SECONDS
    for step in range(first, steps):
        rng, done = derive("student", step), step + 1
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(20 * done / steps, 1 - step / steps)
        loss = student.image_loss(rng) + student.text_loss(rng)
        loss.backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        if time.monotonic() >= due:
            _save(optimiser, checkpoint)
            progress = {"done": done / steps}
            log.info("student: step %d of %d, loss %.3f", done, steps, loss.item(), extra=progress)
            due = time.monotonic() + SAVE_SECONDS


def _save(optimiser: torch.optim.Optimizer, checkpoint: Path) -> None:
    """Each parameter by its number, with Adam's state for it."""
    arrays = {}
    for number, parameter in enumerate(optimiser.param_groups[0]["params"]):
        for name, value in {"value": parameter, **optimiser.state[parameter]}.items():
            arrays[f"{number}/{name}"] = value.numpy(force=True)
    FORMAT.write_arrays(checkpoint, arrays)


def _resume(optimiser: torch.optim.Optimizer, checkpoint: Path) -> int:
    """Returns the number of steps that are done."""
    try:
        arrays = FORMAT.read_arrays(checkpoint)
    except Damaged as error:
        log.warning("%s is damaged (%s), so its work is done again.", checkpoint, error.reason)
        return 0
    for number, parameter in enumerate(optimiser.param_groups[0]["params"]):
        parameter.data.copy_(torch.tensor(arrays[f"{number}/value"]))
        for name in ("step", "exp_avg", "exp_avg_sq"):
            value = torch.tensor(arrays[f"{number}/{name}"], device=parameter.device)
            optimiser.state[parameter][name] = value
    log.info("student: resuming after %d steps", arrays["0/step"])
    return int(arrays["0/step"])
