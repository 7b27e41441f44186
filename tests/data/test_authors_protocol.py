"""`protocol: authors`: its texts, its cropped test images and its split."""

from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.functional import resized_crop

from fedduet.backbone.cache import read_features
from fedduet.backbone.features import write_features
from fedduet.backbone.pixels import Pixels, whole_pixel_box
from fedduet.core.errors import UserError
from fedduet.data.splits import capped_split, split
from fedduet.federation.examples import Examples, Images
from fedduet.paper.output import Output
from fedduet.pipeline.plan import Plan
from tests import fakes

LABELS = np.repeat(np.arange(20), 50)


def test_it_reaches_the_texts_the_features_and_a_skewed_split(tmp_path):
    plan = Plan({"preset": "paper", "protocol": "authors"}, tmp_path)
    runs = {m: plan.run(m, "cifar100", "beta0.1", 5, 0) for m in ("powder", "fedclip", "fedduet")}
    templates = [("a bad photo of a {}.",), ("a picture of a {}",), ()]
    assert [run.template for run in runs.values()] == templates
    assert runs["powder"].underscores
    assert runs["powder"].features.crop_tests
    assert runs["powder"].partition.capped
    even = plan.varied({"template": "{} art"}).run("powder", "tinyimagenet", "iid", 5, 0)
    assert (even.template, even.underscores, even.partition.capped) == (("{} art",), False, False)
    usual = plan.varied({"protocol": "standard"}).run("fedduet", "cifar100", "iid", 5, 0)
    assert usual.key != plan.run("fedduet", "cifar100", "iid", 5, 0).key


def test_a_template_has_the_underscores_and_a_learned_prompt_has_spaces(world):
    method = world.trial("zeroshot").method
    spaces = method.names((8,)).ids
    method = type(method)(
        method.settings, replace(method.setup, templates=["a bad {}."], underscores=True)
    )
    expected = world.model.encode_text(open_clip.tokenize(["a bad lawn_mower."]), normalize=True)
    torch.testing.assert_close(method.template((8,)), expected)
    assert method.names((8,)).ids.equal(spaces)


def test_a_test_image_has_one_crop_wherever_it_stands_and_a_training_image_has_none(world):
    def pixels(rows, crop_tests=True):
        images = Images(world.store, world.backbone(), crop_tests=crop_tests)
        return next(Examples(images, rows).batches(100)).pixels

    train, test = (np.flatnonzero(world.store.is_test == side)[:5] for side in (False, True))
    assert pixels(train).equal(pixels(train, crop_tests=False))
    assert (pixels(test) != pixels(test, crop_tests=False)).flatten(1).any(dim=1).sum() >= 3
    assert pixels(test[::-1].copy())[0].equal(pixels(test[-1:])[0])


@pytest.mark.parametrize("size", [(32, 32), (64, 60), (90, 30)])
def test_the_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    rng, image, draws = np.random.default_rng(0), Image.new("RGB", size), range(3000)
    ours = np.array([whole_pixel_box(*size, rng) for _ in draws])
    boxes = (RandomResizedCrop.get_params(image, [0.9, 1], [3 / 4, 4 / 3]) for _ in draws)
    theirs = np.array([(x, y, x + width, y + height) for y, x, height, width in boxes])
    np.testing.assert_allclose(ours.mean(axis=0), theirs.mean(axis=0), atol=0.1)
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), atol=0.1)


def test_a_cropped_test_image_has_torchvisions_pixels(world, monkeypatch):
    monkeypatch.setattr("fedduet.backbone.pixels.whole_pixel_box", lambda *_: (1, 0, 16, 14))
    row = len(world.store) - 1
    (ours,) = Pixels(world.store, world.backbone(), crop_tests=True).load([row])
    theirs = resized_crop(world.store.image(row), 0, 1, 14, 15, [16, 16], InterpolationMode.BICUBIC)
    np.testing.assert_array_equal(ours, theirs)


def test_cached_features_are_of_those_crops_and_never_of_the_plain_image(world, tmp_path):
    plain, cropped = tmp_path / "plain" / "manifest.json", tmp_path / "cropped" / "manifest.json"
    store, backbone = world.store, world.backbone()
    write_features(plain, store, backbone)
    write_features(cropped, store, backbone, others=[plain], crop_tests=True)
    images = Examples(Images(store, backbone, crop_tests=True), np.arange(len(store)))
    expected = backbone.image(next(images.batches(len(store))).pixels)
    np.testing.assert_allclose(read_features(cropped, "image"), expected, atol=1e-5)
    differs = (read_features(cropped, "image") != read_features(plain, "image")).any(axis=1)
    assert not differs[~store.is_test].any()
    assert differs[store.is_test].mean() > 0.7  # a crop may take the whole image


@pytest.mark.parametrize("seed", range(5))
def test_a_client_with_its_even_share_gets_no_further_class(seed):
    owners = capped_split(LABELS, 5, 0.1, np.random.default_rng(seed))
    held = np.zeros((5, 20), int)
    np.add.at(held, (owners, LABELS), 1)
    before = held.cumsum(axis=1) - held
    assert (before >= 200).any()
    assert not held[before >= 200].any()
    assert held.sum(axis=1).all()


def test_the_cap_evens_out_the_shards_and_keeps_the_skew():
    def draws(function):
        return [function(LABELS, 5, 0.1, np.random.default_rng(seed)) for seed in range(30)]

    capped, plain = draws(capped_split), draws(split)
    sizes = [np.mean([np.bincount(owners).std() for owners in some]) for some in (capped, plain)]
    assert sizes[0] < 0.8 * sizes[1]
    assert np.mean([np.bincount(owners[:50]).max() for owners in capped]) > 35


def test_a_split_that_cannot_reach_every_client_is_refused():
    with pytest.raises(UserError, match="4 clients and a task of 3 images"):
        capped_split(np.arange(3), 4, 0.1, np.random.default_rng(0))


def test_captions_name_the_protocol_and_table_3_has_untouched_clip_under_both(tmp_path):
    def table(name, **keys):
        config = {"preset": "paper", "datasets": "cifar100", "methods": "zeroshot", "seeds": 1}
        output = fakes.finish(Output(Plan(config | keys, tmp_path), name))
        return sorted(run.protocol for run in output.jobs.values()), fakes.caption(output)

    protocols, caption = table("table3")
    assert protocols == ["authors", "standard"]
    assert "Standard protocol, except where a row names the authors'." in caption
    protocols, caption = table("table3", protocol="authors")
    assert protocols == ["authors"]
    assert "The authors' protocol is used" in caption
    assert "Standard" not in caption
    assert "Not comparable" not in caption
    assert "Standard protocol." in table("table1", partitions="iid", tasks=5)[1]
