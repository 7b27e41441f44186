"""The one open_clip model of a run. Sizes, activation and preprocessing are read from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedduet.backbone.blocks import NOTHING, Attached, block_step, compiled_once, run_blocks
from fedduet.backbone.device import half_precision
from fedduet.backbone.jobs import MixedPrecision
from fedduet.core.errors import UserError

PHOTO = "a photo of a"
"""The project's fixed template: these words, the class name and a full stop."""

SAMPLED_BLOCKS = (0, 5, 11)
"""The image blocks, of 12, whose token means are among the frozen features."""
LAST_BLOCKS = 4
"""So many of the last image blocks have their class tokens among the frozen features."""


SHORTEST_CUT = 16
"""A class name that does not fit is cut, unless the prompt leaves it fewer tokens than this."""


class Names(NamedTuple):
    """Class names, each with a full stop and the end token: ids [K, L], the end's position [K]."""

    ids: Tensor
    ends: Tensor


@cache
def tokenizer() -> Any:
    return open_clip.SimpleTokenizer()


def _refuse_hooks(*towers: nn.Module) -> None:
    if any(tower._forward_hooks or tower._forward_pre_hooks for tower in towers):
        raise UserError("a hook on a whole tower would never be called. Put it on a block.")


class Backbone:
    """Both towers, frozen unless a method unfreezes `model`.

    With `mixed_precision`, the blocks run in a 16-bit `precision`. Weights, and what the
    towers return, are float32 everywhere, so logits and losses keep their precision.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        mixed_precision: MixedPrecision = False,
        compiled: bool = False,
    ) -> None:
        self.model = model.to(device).eval().requires_grad_(False)
        self.device = device
        self.precision = half_precision(device) if mixed_precision else torch.float32
        if mixed_precision == "always" and device.type == "cpu":
            self.precision = torch.bfloat16
        self.is_compiled = compiled
        self._step = compiled_once(block_step) if compiled else block_step
        self.preprocess: dict[str, Any] = model.visual.preprocess_cfg
        self.embed_dim: int = model.visual.output_dim
        self.image_width: int = model.visual.transformer.width
        self.image_depth = len(model.visual.transformer.resblocks)
        self.text_width: int = model.transformer.width
        self.text_depth = len(model.transformer.resblocks)
        self._start = torch.tensor([tokenizer().sot_token_id], device=device)
        self._words: dict[str, Tensor] = {}

    @classmethod
    def load(
        cls,
        folder: Path,
        device: torch.device,
        mixed_precision: MixedPrecision = False,
        compiled: bool = False,
    ) -> "Backbone":
        model = open_clip.create_model(f"local-dir:{folder}", require_pretrained=True)
        return cls(model, device, mixed_precision, compiled)

    @property
    def scale(self) -> Tensor:
        return self.model.logit_scale.exp()

    def logits(self, image: Tensor, text: Tensor) -> Tensor:
        """s·cos between image features [B, D] and text features [K, D]."""
        return self.scale * F.normalize(image, dim=-1) @ F.normalize(text, dim=-1).T

    def image_block(self, of_twelve: int) -> int:
        """The image block at the relative depth of a 12-block tower's block."""
        return round(of_twelve * (self.image_depth - 1) / 11)

    def image(self, pixels: Tensor, attached: Attached = NOTHING) -> Tensor:
        """[B, 3, H, W] -> image features [B, D], not normalised."""
        return self.project(self.class_token(self.image_tokens(pixels), attached))

    def image_tokens(self, pixels: Tensor, blocks: int = 0) -> Tensor:
        """The tokens [B, L, W] after the first `blocks` blocks."""
        _refuse_hooks(self.model.visual, self.model.visual.transformer)
        with self._autocast():
            x = self.model.visual._embeds(pixels)
            for block in self.model.visual.transformer.resblocks[:blocks]:
                _, x = self._step(block, x)
        return x

    def class_token(self, tokens: Tensor, attached: Attached = NOTHING, start: int = 0) -> Tensor:
        """From the tokens entering block `start` to the class token after the last LayerNorm."""
        visual = self.model.visual
        with self._autocast():
            x = run_blocks(
                visual.transformer.resblocks, tokens, attached, start=start, step=self._step
            )
        return visual.ln_post(x.float())

    def project(self, class_token: Tensor) -> Tensor:
        return class_token @ self.model.visual.proj

    @torch.no_grad()
    def frozen_features(self, pixels: Tensor) -> dict[str, Tensor]:
        """`image` [B, D], and these [B, W]: `class_token`, `meanN` for N in SAMPLED_BLOCKS, and
        `last1` to `last4`, the raw class token after the Nth block from the end."""
        x, means, tokens = self.image_tokens(pixels), [], []
        with self._autocast():
            for block in self.model.visual.transformer.resblocks:
                _, x = self._step(block, x)
                means.append(x.float().mean(dim=1))
                tokens.append(x[:, 0].to(torch.float32, copy=True))
        class_token = self.model.visual.ln_post(tokens[-1])
        sampled = {f"mean{n}": means[self.image_block(n)] for n in SAMPLED_BLOCKS}
        last = {f"last{n}": tokens[-min(n, len(tokens))] for n in range(1, LAST_BLOCKS + 1)}
        return {"image": self.project(class_token), "class_token": class_token, **sampled, **last}

    def words(self, text: str) -> Tensor:
        """The word embeddings [n, W] of `text`, to serve as a context."""
        if text not in self._words:
            ids = tokenizer().encode(text)
            self._words[text] = torch.tensor(ids, dtype=torch.long, device=self.device)
        return self.model.token_embedding(self._words[text])

    def contexts(self) -> list[str]:
        """The texts that `words` has been asked for."""
        return list(self._words)

    def names(self, classes: Sequence[str], template: str = "{}.", gap: str = " ") -> Names:
        """`gap` stands between the words of a class name."""
        spelt = (name.replace("_", " ").replace(" ", gap) for name in classes)
        texts = (template.replace("{}", name) for name in spelt)
        ids = [[*tokenizer().encode(text), tokenizer().eot_token_id] for text in texts]
        padded = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in ids], batch_first=True)
        ends = torch.tensor([len(row) - 1 for row in ids])
        return Names(padded.to(self.device), ends.to(self.device))

    def text(self, context: Tensor, names: Names, attached: Attached = NOTHING) -> Tensor:
        """Text features [K, D] of [start, context, name, ".", end], not normalised.

        `context` is [n, W], or [K, n, W] for one per name. Under the causal mask padding cannot
        reach the end token, so none is computed beyond the longest name.
        """
        model = self.model
        count, between = len(names.ids), context.shape[-2]
        _refuse_hooks(model.transformer)
        if names.ids.shape[1] > (room := model.context_length - 1 - between) >= SHORTEST_CUT:
            ends = names.ends.clamp(max=room - 1)  # cut as open_clip does, keeping the end token
            names = Names(
                names.ids[:, :room].scatter(1, ends[:, None], tokenizer().eot_token_id), ends
            )
        start = model.token_embedding(self._start).expand(count, -1, -1)
        x = torch.cat([start, context.expand(count, -1, -1), model.token_embedding(names.ids)], 1)
        if (length := x.shape[1]) > model.context_length:
            raise UserError(
                f"a prompt of {between} vectors and the longest class name take {length} "
                f"tokens, and the backbone reads {model.context_length}. Shorten the prompt."
            )
        with self._autocast():
            x = run_blocks(
                model.transformer.resblocks,
                x + model.positional_embedding[:length],
                attached,
                ends=names.ends + 1 + between,
                step=self._step,
            )
        return self.project_text(x)

    def project_text(self, end_token: Tensor) -> Tensor:
        """From the end token after the last block to the text feature."""
        x, projection = self.model.ln_final(end_token.float()), self.model.text_projection
        if isinstance(projection, nn.Linear):
            return projection(x)
        return x if projection is None else x @ projection

    @contextmanager
    def float32(self) -> Iterator[None]:
        """For a loss that 16-bit rounding would drown."""
        precision, self.precision = self.precision, torch.float32
        try:
            yield
        finally:
            self.precision = precision

    def _autocast(self) -> torch.autocast:
        if self.precision == torch.float32:
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, self.precision)
