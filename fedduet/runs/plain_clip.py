"""Writing a trained model as a folder that plain open_clip loads."""

import copy
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedduet.backbone.clip import tokenizer
from fedduet.backbone.fetch import save
from fedduet.backbone.tuning import Tuning
from fedduet.core.errors import UserError
from fedduet.core.files import write_text
from fedduet.federation.method import Method

TEXTS = "texts.json"
TOLERANCE = 1e-3
"""Of a logit."""


@torch.no_grad()
def write(
    folder: Path,
    method: Method[Any],
    classes: Sequence[str],
    config: dict[str, Any],
    pixels: Tensor,
    logits: Tensor,
) -> None:
    """`logits` are the method's own for these `pixels`. The plain model must give them too."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} exists, and is not an empty folder. Name a new one.")
    model = copy.deepcopy(method.backbone.model)
    modules = (value for value in vars(method).values() if isinstance(value, nn.Module))
    for part in dict.fromkeys(part for module in modules for part in module.modules()):
        if isinstance(part, Tuning):
            part.add_to(model)
    image = model.encode_image(pixels, normalize=True)
    for texts in _possible_texts(method, classes):
        plain = model.logit_scale.exp() * image @ _features(model, texts, pixels.device).T
        if torch.allclose(plain, logits, rtol=0, atol=TOLERANCE):
            write_text(folder / TEXTS, json.dumps(dict(zip(classes, texts, strict=True)), indent=1))
            save(folder, model.cpu(), config["model_cfg"], config["preprocess_cfg"])
            return
    raise UserError(
        f"{type(method).__name__} predicts with more than CLIP's own weights, such as prompts, "
        "adapters or a head, so plain open_clip cannot give its logits. Only full tuning with the "
        "text head, and `Tuning`, can be written so. Use `model.predict` for this one."
    )


def _possible_texts(method: Method[Any], classes: Sequence[str]) -> Iterator[list[list[str]]]:
    """For each choice of templates that the method may have made, the texts of each class."""
    setup = method.setup
    gap = "_" if setup.templates and setup.underscores else " "
    names = [name.replace("_", " ").replace(" ", gap) for name in classes]
    own = [[f"{words} {{}}."] for words in method.backbone.contexts()]
    for templates in [setup.templates] if setup.templates else own:
        yield [[template.replace("{}", name) for template in templates] for name in names]


def _features(model: Any, texts: list[list[str]], device: torch.device) -> Tensor:
    """Unit features [K, D]: for each class, the mean over its texts."""
    tokens = (tokenizer()(of_class, model.context_length).to(device) for of_class in texts)
    means = [model.encode_text(each, normalize=True).mean(dim=0) for each in tokens]
    return F.normalize(torch.stack(means), dim=-1)
