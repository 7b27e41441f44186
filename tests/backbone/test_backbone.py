import json

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedduet.backbone import fetch
from fedduet.backbone.anchors import compute_anchors
from fedduet.backbone.blocks import Attached
from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device
from fedduet.backbone.jobs import WEIGHTS, Weights
from fedduet.backbone.pixels import Pixels
from fedduet.check.world import ARCHITECTURE, CLASSES, changed, tiny_model
from fedduet.config import Config
from fedduet.core.errors import UserError
from fedduet.methods.fedduet.model import DuetModel
from fedduet.methods.fedduet.settings import Settings
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import FULL_TUNING
from tests.trial import World

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def mini_clip(shared):
    return open_clip.create_model(f"local-dir:{shared}/models/mini-clip")


@pytest.mark.parametrize("name", ["mini_clip", "vit_b16"])
@torch.no_grad()
def test_untrained_adapted_towers_equal_open_clip(name, request):
    backbone = Backbone(clip := request.getfixturevalue(name), CPU)
    model = DuetModel(backbone, Settings()).eval()
    pixels = torch.randn(2, 3, *clip.visual.image_size, generator=torch.Generator().manual_seed(0))
    classes = ["cat", "lawn mower", "R&D's 3-D café"]
    texts = open_clip.tokenize([f"a photo of a {name}." for name in classes])
    image, text = model.image(pixels).features, model.text(backbone.names(classes)).features
    torch.testing.assert_close(image, clip.encode_image(pixels, normalize=True))
    torch.testing.assert_close(text, clip.encode_text(texts, normalize=True))
    torch.testing.assert_close(backbone.frozen_features(pixels)["image"], clip.encode_image(pixels))


def test_the_shared_adapters_size_on_vit_b16(vit_b16):
    model = DuetModel(Backbone(vit_b16, CPU), Settings())
    assert (
        sum(p.numel() for name, p in model.named_parameters() if ".shared." in name) == 15_756_288
    )


@pytest.fixture(scope="module")
def large_world(vit_b16, tmp_path_factory):
    return World(tmp_path_factory.mktemp("store"), vit_b16, copied=False, train=1, test=0)


@pytest.mark.every_method(gradient=True)
@pytest.mark.reference
def test_a_training_step_on_vit_b16(large_world, method):
    # Fed-Duet's second round is its semantic stage, and pFedMoAP's the first with experts.
    sizes = (2, 1) if method == "pfedmoap" else (2,)
    settings = {"rounds": 2 if method in ("fedduet", "pfedmoap") else 1, "lr": 1e-5}
    if method == "moafcl":
        settings["gate_epochs"] = 1
    trial, moved = large_world.trial(method, sizes, **settings), []

    def watch(optimiser, *_):
        moved.append(
            any(p.grad is not None and p.grad.any() for p in optimiser.param_groups[0]["params"])
        )

    before = trial.states()
    with register_optimizer_step_pre_hook(watch):
        after = trial.learn().states()
    assert moved
    assert all(moved)
    assert any(changed(a, b) for a, b in zip(before, after, strict=True))
    assert all(value.isfinite().all() for state in after for value in state.values())
    assert trial.backbone.model.visual.proj.requires_grad == (method in FULL_TUNING)


@torch.no_grad()
def test_a_prefix_acts_as_extra_keys_and_values(world):
    backbone = world.backbone()
    tokens, extra = backbone.image_tokens(torch.randn(2, 3, 16, 16), 2), torch.randn(2, 3, 48)
    block = backbone.model.visual.transformer.resblocks[2]
    projected = block.ln_1(extra) @ block.attn.in_proj_weight.T + block.attn.in_proj_bias
    _, keys, values = projected.chunk(3, dim=-1)
    as_prefix = backbone.class_token(tokens, Attached(prefixes={2: (keys, values)}), start=2)
    as_tokens = backbone.class_token(tokens, Attached(tokens={2: extra}), start=2)
    prepended = backbone.model.visual.ln_post(block(torch.cat([extra, tokens], dim=1))[:, 3])
    torch.testing.assert_close(as_prefix, prepended)
    torch.testing.assert_close(as_tokens, prepended)


def test_pixels_equal_open_clips_preprocessing(world, vit_b16):
    pixels = Pixels(world.store, Backbone(vit_b16, CPU))
    theirs = open_clip.image_transform(224, is_train=False)(world.store.image(7))
    torch.testing.assert_close(pixels.finish(pixels.load([7]))[0], theirs)
    assert not pixels.load([7], np.random.default_rng(0)).equal(pixels.load([7]))


def test_anchors_are_centroids_of_the_imagenet_names(world):
    backbone = world.backbone()
    words = torch.stack([backbone.words(n).mean(dim=0) for n in open_clip.IMAGENET_CLASSNAMES])
    anchors = torch.from_numpy(compute_anchors(backbone, 4, seed=0))
    nearest = torch.cdist(words, anchors).argmin(dim=1)
    means = torch.stack([words[nearest == k].mean(dim=0) for k in range(4)])
    torch.testing.assert_close(anchors, means, atol=2e-4, rtol=0)


def test_a_prompt_that_is_too_long_is_refused(world):
    backbone = world.backbone()
    with pytest.raises(UserError, match="backbone reads 77"):
        backbone.text(torch.zeros(75, 16), backbone.names(CLASSES))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ViT-B-16:openai", "wrong activation.*ViT-B-16-quickgelu:openai"),
        ("ViT-B-16-SigLIP:webli", "SigLIP cannot be used.*open_clip's own ViT"),
        ("RN50-quickgelu:openai", "cannot be used"),
        ("coca_ViT-B-32:laion2b_s13b_b90k", "cannot be used"),
        ("ViT-L-14-CLIPA:datacomp1b", "cannot be used.*class token"),
        ("ViT-B-61:openai", "Did you mean 'ViT-B-16'"),
        ("ViT-B-16-quickgelu:opnai", "Did you mean 'openai'"),
    ],
)
def test_a_wrong_backbone_name_is_refused_before_any_download(source, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Weights(source=source, identity=source).build(tmp_path)


def stored(source, results):
    folder = ensure(Weights(source=source, identity=source), results).parent
    return Backbone.load(folder, CPU)


@pytest.mark.reference
def test_the_default_backbone_is_stored_with_its_activation_and_preprocessing(
    vit_b16, tmp_path, monkeypatch
):
    save_file(vit_b16.state_dict(), download := tmp_path / "random.safetensors")
    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda *_, **__: str(download))
    backbone = stored(Config().backbone, tmp_path)
    assert not changed(backbone.model.state_dict(), vit_b16.state_dict())
    assert type(backbone.model.transformer.resblocks[0].mlp.gelu).__name__ == "QuickGELU"
    assert tuple(backbone.preprocess["mean"]) == open_clip.OPENAI_DATASET_MEAN


def test_a_hub_backbone_is_stored(tiny_folder, tmp_path, monkeypatch):
    def download(model_id, filename, revision):
        assert (model_id, revision) == ("lab/tiny", "abc")
        return str(tiny_folder / (filename if filename.endswith(".json") else WEIGHTS))

    monkeypatch.setattr(fetch, "download_pretrained_from_hf", download)
    backbone = stored("hf-hub:lab/tiny@abc", tmp_path)
    assert not changed(backbone.model.state_dict(), tiny_model().state_dict())
    assert tuple(backbone.preprocess["mean"]) == (0.5, 0.5, 0.5)


def test_a_tower_that_the_methods_cannot_use_is_refused():
    config = json.loads(json.dumps(ARCHITECTURE))
    config["vision_cfg"]["pool_type"] = "avg"
    with pytest.raises(UserError, match=r"pooled cannot be used.*class token"):
        fetch.check_architecture("pooled", open_clip.CLIP(**config), config)


def test_a_missing_gpu_is_an_error_and_no_fallback(monkeypatch):
    monkeypatch.setenv("FEDDUET_DEVICE", "cuda:99")
    with pytest.raises(UserError, match="no such GPU"):
        choose_device()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_openais_torchscript_file_loads_and_needs_its_activation(tmp_path):
    weights = {name: value.half() for name, value in tiny_model().state_dict().items()}
    holder = torch.nn.Module()
    for path, value in (weights | {"input_resolution": torch.tensor(16)}).items():
        module, (*parents, leaf) = holder, path.split(".")
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_buffer(leaf, value)
    torch.jit.script(holder).save(file := tmp_path / "ViT-tiny.pt")

    def load(**changes):
        config = json.dumps({"model_cfg": ARCHITECTURE | changes})
        (tmp_path / "open_clip_config.json").write_text(config)
        job = Plan({"backbone": str(file)}, tmp_path).run("zeroshot", "digits", "iid", 2, 0).weights
        return Backbone.load(ensure(job, tmp_path).parent, CPU).model.state_dict()

    with pytest.raises(UserError, match="need QuickGELU"):
        load()
    assert not changed(load(quick_gelu=True), {name: v.float() for name, v in weights.items()})


def test_a_transformers_folder_is_refused_by_that_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "clip"}')
    (tmp_path / "model.safetensors").touch()
    for backbone in (f"local-dir:{tmp_path}", str(tmp_path / "model.safetensors")):
        with pytest.raises(UserError, match="format of the transformers library"):
            Plan({"backbone": backbone}, tmp_path)
