"""The default backbone as downloaded. Random weights lack its large activations and logit scale."""

import open_clip
import pytest
import torch
from PIL import Image
from skimage import data

from fedduet.backbone.clip import Backbone
from fedduet.backbone.jobs import Weights
from fedduet.config import Config
from fedduet.methods.fedduet.model import DuetModel
from fedduet.methods.fedduet.settings import Settings
from fedduet.pipeline.builder import ensure

pytestmark = pytest.mark.openai
PHOTOS = {"astronaut": data.astronaut, "cat": data.chelsea, "cup of coffee": data.coffee}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = Config().backbone
    return ensure(
        Weights(source=source, identity=source), tmp_path_factory.mktemp("results")
    ).parent


@pytest.fixture(scope="module")
@torch.no_grad()
def expected():
    """The photos' pixels and logits, by open_clip alone."""
    clip, preprocess = open_clip.create_model_from_pretrained("ViT-B-16-quickgelu", "openai")
    pixels = torch.stack([preprocess(Image.fromarray(photo())) for photo in PHOTOS.values()])
    texts = open_clip.tokenize([f"a photo of a {name}." for name in PHOTOS])
    return pixels, clip.get_logits(pixels, texts)[0]


@pytest.mark.parametrize(
    ("precision", "error"), [(torch.float32, 1e-3), (torch.float16, 0.05), (torch.bfloat16, 0.4)]
)
@torch.no_grad()
def test_zero_shot_logits_equal_open_clips(folder, expected, precision, error):
    (backbone := Backbone.load(folder, torch.device("cpu"))).precision = precision
    pixels, logits = expected
    text = backbone.text(backbone.words("a photo of a"), backbone.names(list(PHOTOS)))
    ours = backbone.logits(backbone.image(pixels), text)
    assert ours.argmax(dim=1).tolist() == [0, 1, 2]
    torch.testing.assert_close(ours, logits, atol=error, rtol=0)


@torch.no_grad()
def test_fed_duets_towers_start_at_zero_shot(folder, expected):
    backbone = Backbone.load(folder, torch.device("cpu"))
    model, (pixels, logits) = DuetModel(backbone, Settings()).eval(), expected
    image, text = model.image(pixels), model.text(backbone.names(list(PHOTOS)))
    ours = backbone.logits(image.features, text.features)
    torch.testing.assert_close(ours, logits, atol=1e-3, rtol=0)
