"""A method from a notebook, and a trained model for plain open_clip."""

import inspect
import json

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from fedduet import About, Method, api
from fedduet.core.errors import UserError
from fedduet.core.source_code import ROOT
from fedduet.methods.fedclip import FedCLIP
from fedduet.methods.fedprox import FedProx


@pytest.fixture(scope="module")
def train(tiny_folder, tmp_path_factory):
    results = tmp_path_factory.mktemp("results")
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}
    config |= {"rounds": 1, "clients": 2, "tasks": 2}

    def run(method, keys=None, **options):
        return api.train(method, config=config | (keys or {}), results=results, **options)

    return run


def test_a_class_trains_as_its_file_would_and_anew_at_each_call(train):
    rate = 1.0

    class Mine(FedCLIP):
        def train(self, client, message, shard, turn):
            turn.notes["rate"] = rate
            return super().train(client, message, shard, turn)

    options = {"about": About("Mine", features=True), "keys": {"settings": {"mine": {"lr": 1e-2}}}}
    first = train(Mine, **options)
    assert first.record.counts == train("fedclip").record.counts
    rate = 2.0
    second = train(Mine, **options)
    assert first.record.key != second.record.key
    assert second.record.exchanges[0]["notes"]["0"]["rate"] == 2


def test_a_class_that_cannot_be_used_is_refused(train):
    class Mine(FedProx):
        pass

    with pytest.raises(UserError, match="needs its method's file"):
        train(Mine, save=True)
    with pytest.raises(UserError, match="dict is not a subclass of Method"):
        train(dict)
    with pytest.raises(UserError, match="mu is -1"):
        train(Mine, {"settings": {"mine": {"mu": -1}}})


def plain_probabilities(folder, file):
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    texts = json.loads((folder / "texts.json").read_text())
    with torch.no_grad():
        means = [model.encode_text(open_clip.tokenize(t), True).mean(0) for t in texts.values()]
        image = model.encode_image(transform(Image.open(file))[None], True)
        logits = model.logit_scale.exp() * image @ F.normalize(torch.stack(means)).T
    return dict(zip(texts, logits.softmax(1)[0].tolist(), strict=True))


@pytest.mark.parametrize("method", ["fedavg", "every"])
def test_plain_open_clip_gives_the_trained_models_answer(train, tiny_folder, tmp_path, method):
    every = "('query', 'key', 'value', 'out', 'up', 'down'), 2, 3, norms=True, biases=True)"
    code = (ROOT / "examples" / "lora.py").read_text()
    (tmp_path / "every.py").write_text(code.replace("settings.projections, settings.rank)", every))
    keys = {"settings": {method: {"lr": 1e-2}}}
    if method == "every":
        keys |= {"own_methods": tmp_path / "every.py", "template": ["a {}", "the number {}."]}
    model = api.load_model(train(method, keys, save=True).models[0])
    model.to_open_clip(tmp_path / "plain")

    file = tmp_path / "image.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
        file
    )
    (guess,) = model.predict([file])
    plain = plain_probabilities(tmp_path / "plain", file)
    assert plain[guess.label] == max(plain.values()) == pytest.approx(guess.probability, rel=1e-4)
    before, after = (
        open_clip.create_model(f"local-dir:{f}") for f in (tiny_folder, tmp_path / "plain")
    )
    weights = (each.visual.transformer.resblocks[0].attn.in_proj_weight for each in (before, after))
    assert not torch.equal(*weights)
    with pytest.raises(UserError, match="is not an empty folder"):
        model.to_open_clip(tmp_path / "plain")


@pytest.mark.parametrize("method", ["fedclip", "fed_cprompt", "pfedmoap", "fed_ridge"])
def test_a_model_with_more_than_clips_weights_is_refused(train, tmp_path, method):
    with pytest.raises(UserError, match="predicts with more than CLIP's own weights"):
        api.load_model(train(method, save=True).models[0]).to_open_clip(tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


def test_the_toolkit_page_has_each_hooks_signature():
    page = (ROOT / "docs" / "method-toolkit.md").read_text("utf-8")
    hooks = (
        "start",
        "opening",
        "phases",
        "send",
        "train",
        "merge",
        "closing",
        "deploy",
        "predictor",
    )
    for hook in hooks:
        first_line = inspect.getsource(getattr(Method, hook)).splitlines()[0]
        assert f"`{first_line.strip().removeprefix('def ').removesuffix(':')}`" in page
