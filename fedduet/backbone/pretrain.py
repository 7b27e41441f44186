"""The demo's backbone: a tiny open_clip model, pretrained on numbers set in matplotlib's fonts.

It never sees handwriting, so the demo's methods have a real gap to close.
"""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fedduet.backbone.clip import PHOTO, Backbone
from fedduet.backbone.fetch import save
from fedduet.backbone.jobs import DemoWeights
from fedduet.core.compute import AUTO, Compute
from fedduet.core.seeds import derive
from fedduet.data.sources.digits import CLASSES, compose

ARCHITECTURE: dict[str, Any] = {
    "embed_dim": 32,
    "vision_cfg": {
        "image_size": 16,
        "patch_size": 8,
        "width": 48,
        "layers": 6,
        "head_width": 24,
        "mlp_ratio": 2,
    },
    "text_cfg": {"width": 24, "layers": 6, "heads": 2, "mlp_ratio": 2},
}
PREPROCESS = {"size": (16, 16), "mean": (0.5,) * 3, "std": (0.5,) * 3, "interpolation": "bicubic"}
FONTS = (
    "DejaVuSans",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSerif",
    "STIXGeneral",
    "STIXGeneralItalic",
    "cmss10",
    "cmtt10",
)
TEMPLATES = (PHOTO, "a bad photo of a", "a picture of a", "a photo of a number")
NUMBERS_PER_STEP, IMAGES_PER_NUMBER, GLYPHS_PER_DIGIT = 32, 2, 400
LOGIT_SCALE = 20.0


def build(job: DemoWeights, results: Path, compute: Compute = AUTO) -> None:
    save(job.output(results).parent, pretrain(job.steps), ARCHITECTURE, PREPROCESS)


def pretrain(steps: int) -> Any:
    rng = derive("pretrain")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = open_clip.CLIP(**ARCHITECTURE, init_logit_scale=np.log(LOGIT_SCALE))
    model.visual.preprocess_cfg = PREPROCESS
    backbone = Backbone(model, torch.device("cpu"))
    trained = [p.requires_grad_() for p in model.parameters() if p is not model.logit_scale]
    optimiser = torch.optim.AdamW(trained, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, steps, cycle_momentum=False)
    glyphs = render_glyphs(rng)
    labels = torch.arange(NUMBERS_PER_STEP).repeat(IMAGES_PER_NUMBER)

    for _ in range(steps):
        numbers = rng.permutation(100)[:NUMBERS_PER_STEP]
        digits = np.stack(divmod(numbers[labels], 10))
        images = compose(*glyphs[digits, rng.integers(GLYPHS_PER_DIGIT, size=digits.shape)])
        pixels = torch.from_numpy(2 * images - 1)[:, None].expand(-1, 3, -1, -1)
        names = backbone.names([CLASSES[number] for number in numbers])
        text = backbone.text(_context(backbone, rng), names)
        F.cross_entropy(backbone.logits(backbone.image(pixels), text), labels).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return model.requires_grad_(False)


def render_glyphs(rng: np.random.Generator) -> np.ndarray:
    """[10, GLYPHS_PER_DIGIT, 8, 8] in [0, 1], of random font, weight, slant and width."""
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(folder / f"{name}.ttf", 40) for name in FONTS]
    glyphs = np.empty((10, GLYPHS_PER_DIGIT, 8, 8), np.float32)
    for digit, i in np.ndindex(glyphs.shape[:2]):
        page = Image.new("L", (64, 64))
        font, weight = fonts[i % len(fonts)], int(rng.integers(0, 3))
        ImageDraw.Draw(page).text((32, 32), str(digit), 255, font, "mm", stroke_width=weight)
        page = page.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
        width = int(rng.integers(17, 27))
        cell = Image.new("L", (32, 32))
        left = (32 - width) // 2 + int(rng.integers(-2, 3))
        cell.paste(page.crop(page.getbbox()).resize((width, 32)), (left, 0))
        glyphs[digit, i] = np.asarray(cell.reduce(4)) / 255
    return glyphs


def _context(backbone: Backbone, rng: np.random.Generator) -> Tensor:
    """A template, or random vectors, so that the model reads names after learned prompts too."""
    if rng.random() < 0.5:
        return backbone.words(TEMPLATES[rng.integers(len(TEMPLATES))])
    shape = (rng.choice([4, 8, 16]), backbone.text_width)
    return torch.from_numpy(rng.normal(0, rng.choice([0, 0.02, 0.1]), shape)).float()
