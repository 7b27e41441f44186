"""The fast paths give what the plain ones give."""

import copy
import re
from collections import Counter
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU

from benchmarks import plain
from fedduet.backbone import blocks, clip, pixels
from fedduet.backbone.casts import cast_once
from fedduet.backbone.clip import Backbone
from fedduet.backbone.pixels import Pixels
from fedduet.check.elsewhere import ELSEWHERE, Elsewhere
from fedduet.check.world import CLASSES, TASKS, same, tiny_model
from fedduet.data.store import Store
from fedduet.federation import training, uploads
from fedduet.federation.examples import Examples, Images
from fedduet.federation.method import Setup
from fedduet.federation.state import restore, snapshot
from fedduet.methods.fedclip import FedCLIP
from fedduet.methods.fedduet import FedDuet, Settings, adapters
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from tests.trial import shaken

CPU, MAPS = torch.device("cpu"), Path("/proc/self/maps")


@pytest.mark.parametrize("parametric", [True, False])
@pytest.mark.parametrize("size", ["tiny", pytest.param("vit_b16", marks=pytest.mark.reference)])
def test_logits_and_gradients_equal_the_plain_ones(world, size, parametric, request):
    """ViT-B/16 has QuickGELU, and enough tokens for its experts to be gathered."""
    clip = tiny_model() if size == "tiny" else request.getfixturevalue(size)
    backbone = Backbone(clip, CPU)
    torch.manual_seed(0)
    client = FedDuet(Settings(pool_start="normal"), Setup(backbone, CLASSES, 1, 1))
    model, slow, names = client.model, plain.PlainDuet(client), client.names((0, 2, 8))
    restore(model, shaken(client.initial, 0.02))
    trained = slow.stage(parametric).param_groups[0]["params"]
    model.eval()
    rows, labels = np.array([0, 30]), torch.tensor([0, 1])
    batch = plain.pixels(backbone, world.store, rows)
    prompts = client.start()["pool"][:2]

    dispatched = slow.dispatched(names, prompts)
    expected = slow.loss(batch, labels, names, dispatched, parametric)
    image, text = model.image(batch), model.text(names)
    logits = model.logits(image.features, text.features, model.dispatched(names, prompts))
    loss = F.cross_entropy(logits, labels)
    if parametric:
        loss = loss + sum(client.routing_losses(image, text, labels, None)[0].values())

    torch.testing.assert_close(logits, slow.predict(batch, names, dispatched), atol=1e-4, rtol=0)
    ours, theirs = (
        torch.autograd.grad(x, trained, materialize_grads=True) for x in (loss, expected)
    )
    assert sum(bool(gradient.any()) for gradient in theirs) > 0.8 * len(theirs)
    for own, other in zip(ours, theirs, strict=True):
        assert (own - other).norm() <= 1e-3 * other.norm()


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_gathered_experts_run_in_16_bits_on_the_chosen_device(world, precision, monkeypatch):
    monkeypatch.setattr(adapters, "LONG", 2)
    with Elsewhere():
        trial = world.trial("fedduet", (4,), device=ELSEWHERE)
        trial.backbone.precision = precision
        up = trial.learn().clients[0]["model/towers.image.local.0.up"]
    assert up.any()
    assert up.isfinite().all()


def test_full_tunings_gradients_equal_open_clips():
    clip = tiny_model()
    for block in (*clip.transformer.resblocks, *clip.visual.transformer.resblocks):
        block.mlp.gelu = QuickGELU()
    backbone, batch = Backbone(clip, CPU), torch.linspace(-2, 2, 1536).view(2, 3, 16, 16)
    parameters = list(clip.requires_grad_(True).parameters())
    text = backbone.text(backbone.words("a"), backbone.names(CLASSES))
    ours = backbone.logits(backbone.image(batch), text)
    theirs, _ = clip.get_logits(batch, open_clip.tokenize([f"a {name}." for name in CLASSES]))
    found = [
        torch.autograd.grad(logits.logsumexp(1).sum(), parameters) for logits in (ours, theirs)
    ]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_dropout_keeps_an_adapters_mean_on_both_paths():
    torch.manual_seed(0)
    experts = adapters.Adapters(4, 8, 3, dropout=0.4)
    restore(experts, shaken(snapshot(experts), 0.5))
    h, gates = torch.randn(4).expand(1, 20_000, 4), torch.tensor([[0.7, 0, 0.3]])
    expected = experts.eval()(h, gates)[0, 0]
    for dropped in (experts.train()(h, gates), experts.chosen(h, gates, 2)):
        assert dropped[0].std(dim=0).min() > 0.05
        torch.testing.assert_close(dropped[0].mean(dim=0), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("order", ["parametric_first", "semantic_first"])
def test_cached_image_features_are_always_those_of_the_current_adapters(world, order, monkeypatch):
    memo, uses = Examples.memo, Counter()

    def checked(shard, name, compute):
        cached = memo(shard, name, compute)

        def features(batch):
            torch.testing.assert_close(cached(batch), compute(batch))
            uses[shard] += 1
            return cached(batch)

        return features

    monkeypatch.setattr(Examples, "memo", checked)
    world.trial("fedduet", (8, 8), rounds=4, order=order).learn(2)
    assert list(uses.values()) == [2] * 4


def test_cropped_images_bypass_both_caches(world):
    trial = world.trial("fedclip", random_crop=True)
    shard = trial.shards(TASKS[0])[0]
    batch = next(shard.batches(12, np.random.default_rng(0)))
    fresh = trial.backbone.image(batch.pixels)
    torch.testing.assert_close(batch.frozen("image"), fresh)
    assert shard.memo("own", lambda batch: trial.backbone.image(batch.pixels))(batch).equal(fresh)
    assert not torch.allclose(fresh, shard.frozen("image")[batch.index], atol=1e-3)


@pytest.mark.parametrize("method", ["fedduet", "fedavg"])
def test_a_predictors_texts_follow_the_client_and_its_training(world, method):
    trial, texts = world.trial(method), []
    for _ in range(2):
        trial.learn()
        for client in range(2):
            texts.append(
                trial.federation.predictor(client, (0, 1))(trial.batch()).text.sum().item()
            )
    assert len(set(texts)) == (4 if trial.about.personal else 2)


def test_stored_features_depend_on_images_weights_and_precision_alone(tiny_folder, tmp_path):
    def key(method="fedclip", partition="iid", seed=0, **config):
        return Plan(config, tmp_path).run(method, "digits", partition, 2, seed).features.key

    assert key() == key("moafcl", "beta0.1", 1, rounds=7, compile=True, mixed_precision="always")
    changes = [{"train_per_class": 3}, {"validation": 0.5}]
    changes += [{"mixed_precision": False}]
    others = [key(backbone=f"local-dir:{tiny_folder}"), *(key(**change) for change in changes)]
    assert len({key(), *others}) == 5


@pytest.fixture(scope="module")
def cifar(shared, tmp_path_factory):
    config = {"archives": shared / "data", "verify": False, "train_per_class": 1}
    plan = Plan(config, tmp_path_factory.mktemp("results"))
    return Store(ensure(plan.data("cifar100"), plan.results))


@pytest.mark.parametrize("side", [16, 56, 224])
def test_batched_resizing_equals_open_clips_but_for_rounding_ties(cifar, side):
    model = tiny_model()
    model.visual.image_size = (side, side)
    model.visual.preprocess_cfg = model.visual.preprocess_cfg | {"size": (side, side)}
    own = Pixels(cifar, backbone := Backbone(model, CPU))
    levels = 127.5 * (own.finish(own.held[:50]) - plain.pixels(backbone, cifar, range(50))).abs()
    assert levels.max() < 2.01
    assert (levels > 0.5).float().mean() < 0.005


@torch.no_grad()
def test_zero_shot_on_batched_resizing_equals_open_clips(cifar, shared):
    backbone = Backbone.load(shared / "models" / "mini-clip", CPU)
    text = backbone.text(backbone.words("a photo of a"), backbone.names(cifar.classes))
    own, rows, right = Pixels(cifar, backbone), np.flatnonzero(cifar.is_test)[::10], []
    for batch in (own.finish(own.held[rows]), plain.pixels(backbone, cifar, rows)):
        guesses = backbone.logits(backbone.image(batch), text).argmax(dim=1).numpy()
        right.append(100 * np.mean(guesses == cifar.labels[rows]))
    assert right[0] > 50
    assert right[0] == pytest.approx(right[1], abs=0.3)


def test_a_dataset_beyond_the_bound_streams_the_same_pixels(world, monkeypatch):
    found = []
    for bound in (len(world.store) * 16 * 16 * 3, len(world.store) * 16 * 16 * 3 - 1):
        monkeypatch.setattr(pixels, "HELD_BYTES", bound)
        images = Images(world.store, world.backbone())
        batches = Examples(images, np.arange(5, 50)).batches(8, np.random.default_rng(0))
        found.append((images.pixels.held is None, torch.cat([batch.pixels for batch in batches])))
    assert [streamed for streamed, _ in found] == [False, True]
    assert found[0][1].equal(found[1][1])


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux")
def test_uploads_beyond_the_bound_wait_on_disk_and_change_nothing(world, monkeypatch):
    expected, mapped = world.trial("fedclip").learn(), []

    class Watched(FedCLIP):
        def merge(self, server, replies, turn):
            mapped.append(len(set(re.findall(r"/\S*/upload", MAPS.read_text()))))
            super().merge(server, replies, turn)

    monkeypatch.setattr(uploads, "IN_MEMORY_BYTES", 10_000)  # room for one of the three
    assert same(world.trial("fedclip", kind=Watched).learn().states(), expected.states())
    assert mapped == [2, 2]


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_in_float16_an_overflow_skips_its_step_and_halves_the_scale(world, optimiser):
    def train(precision, factors):
        trial = world.trial("fedclip", (8 * len(factors),), optimiser=optimiser, weight_decay=0)
        trial.backbone.precision, turn = precision, trial.turn()
        weight, factors = torch.ones(1, requires_grad=True), iter(factors)

        def losses(batch):
            return {"loss": (weight.to(precision) * next(factors)).float().sum()}

        training.fit([weight], losses, trial.shards(TASKS[0])[0], turn, trial.settings)
        return weight.item(), turn.notes.get("loss_scale")

    assert train(torch.float16, [100, 1, 1]) == (train(torch.float32, [1, 1])[0], 512)


def test_in_float16_a_small_gradient_survives(world):
    (backbone := world.backbone()).precision = torch.float16
    weight = torch.ones(1, requires_grad=True)
    (gradient,) = training.gradients(1e-8 * weight.half().float().sum(), [weight], backbone)
    assert gradient.item() == pytest.approx(1e-8, rel=0.01)


def test_a_tensor_left_on_the_host_would_be_seen(world):
    class Forgetful(FedCLIP):
        def image(self, batch):
            return super().image(batch) * torch.ones(32)

    with Elsewhere(), pytest.raises(RuntimeError, match="mul mixes the device with a host tensor"):
        world.trial("fedclip", kind=Forgetful, device=ELSEWHERE).learn()


@pytest.mark.reference
@pytest.mark.parametrize(("method", "tasks"), [("fedknow", 2), ("fedduet", 1)])
def test_blocks_compile_whole_and_train_as_the_others_do(world, monkeypatch, method, tasks):
    """FedKNOW goes backward through a graph several times, and Fed-Duet has adapters that draw
    random numbers. A graph break is an error here. The backend generates no code."""
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def trained():
        return world.trial(method, (8,)).learn(tasks).logits()

    def compile_whole(function, dynamic, options):
        functions.add(function.__name__)
        return compile_(function, backend=backend, dynamic=dynamic, fullgraph=True)

    monkeypatch.setattr(adapters, "LONG", 6)  # so that texts and images take different paths
    expected, functions = trained(), set()
    monkeypatch.setattr(torch, "compile", compile_whole)
    for module in (clip, adapters):
        monkeypatch.setattr(module, "compiled_once", blocks.compiled_once.__wrapped__)
    compiled = Backbone(copy.deepcopy(world.model), CPU, compiled=True)
    monkeypatch.setattr(world, "backbone", lambda device: compiled)
    logits = trained()
    assert graphs
    assert ("block_term" in functions) == (method == "fedduet")
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_weights_that_are_cast_once_give_autocasts_result_and_are_never_stale(world):
    backbone = Backbone(copy.deepcopy(world.model), CPU, "always")
    names, context = backbone.names(CLASSES), backbone.words("a")
    plain = backbone.text(context, names)
    with backbone.float32():
        exact = backbone.text(context, names)
    with cast_once(backbone.model):
        assert backbone.text(context, names).equal(plain)
        with backbone.float32():
            assert backbone.text(context, names).equal(exact)
    backbone.model.transformer.resblocks[0].attn.out_proj.weight.data *= 2
    with cast_once(backbone.model):
        assert not backbone.text(context, names).equal(plain)


def test_a_cpu_takes_bfloat16_only_when_told_always(world):
    features = []
    for mixed in (False, True, "always"):
        backbone = Backbone(copy.deepcopy(world.model), CPU, mixed)
        batch = next(Examples(Images(world.store, backbone), np.arange(4)).batches(4))
        text = backbone.text(backbone.words("a"), backbone.names(CLASSES))
        features.append(torch.cat([backbone.image(batch.pixels), text]))
    exact, default, rounded = features
    assert torch.equal(default, exact)
    assert (rounded != exact).any(dim=1).all()
    assert F.cosine_similarity(rounded, exact).min() > 0.999


@pytest.mark.gpu
def test_a_gpu_in_mixed_precision_agrees_with_the_cpu(world, vit_b16):
    features = []
    for device in (CPU, torch.device("cuda")):
        backbone = Backbone(copy.deepcopy(vit_b16), device, mixed_precision=True)
        batch = next(Examples(Images(world.store, backbone), np.arange(4)).batches(4))
        text = backbone.text(backbone.words("a"), backbone.names(CLASSES))
        features.append(torch.cat([backbone.image(batch.pixels), text]).cpu())
    assert F.cosine_similarity(*features).min() > 0.999
