"""Table 9's distilled backbone."""

import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch

from fedduet.backbone import distil
from fedduet.backbone.clip import PHOTO, Backbone
from fedduet.backbone.fetch import save
from fedduet.backbone.jobs import WEIGHTS
from fedduet.backbone.pixels import Pixels
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.check.elsewhere import ELSEWHERE, Elsewhere
from fedduet.core.errors import UserError
from fedduet.data.store import Store, write_split
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan

SAMPLE = Path(__file__).parents[1] / "samples" / "v3" / "distillation.npz"
ARCHITECTURE = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 8, "layers": 5, "head_width": 8},
    "text_cfg": {"width": 8, "layers": 5, "heads": 1},
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A function from a number of steps to a student's job, whose inputs are in `job.results`."""
    folder = tmp_path_factory.mktemp("student")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        save(folder / "model", open_clip.CLIP(**ARCHITECTURE), ARCHITECTURE, PREPROCESS)
    plan = Plan({"backbone": f"local-dir:{folder / 'model'}"}, folder / "results")
    student = plan.run("zeroshot", "digits", "iid", 5, 0, compression="student").weights
    student = student.replaced(data=student.data.replaced(train_per_class=2, test_per_class=1))
    for needed in student.inputs():
        ensure(needed, plan.results)

    def with_steps(steps):
        return student.replaced(steps=steps)

    with_steps.results = plan.results
    return with_steps


def loaded(weights, results):
    return Backbone.load(ensure(weights, results).parent, torch.device("cpu"))


def test_it_keeps_the_blocks_that_the_authors_code_keeps():
    assert distil.kept_blocks(12) == [0, 1, 2, 4, 6, 8, 10, 11]
    assert distil.kept_blocks(24)[-4:] == [18, 20, 22, 23]
    with pytest.raises(UserError, match="4 blocks is too shallow"):
        distil.kept_blocks(4)


def test_both_towers_come_nearer_to_the_whole_ones_on_unseen_inputs(job, monkeypatch):
    monkeypatch.setattr(distil, "LEARNING_RATE", 5e-3)
    store = Store(job(1).data.output(job.results))

    def features(weights):
        model = loaded(weights, job.results)
        pixels = Pixels(store, model)
        images = pixels.finish(pixels.load(np.flatnonzero(store.is_test).tolist()))
        return model.image(images), model.text(model.words(PHOTO), model.names(["oak", "tulip"]))

    towers = zip(features(job(1).whole), features(job(1)), features(job(40)), strict=True)
    for whole, before, after in towers:
        assert distil.distance(after, whole).mean() < 0.5 * distil.distance(before, whole).mean()
    student = loaded(job(40), job.results)
    assert (student.image_depth, student.text_depth) == (4, 4)


def stop_after_a_save(student, results, monkeypatch):
    def save_and_stop(*given, plain=distil._save):
        plain(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(distil, "SAVE_SECONDS", 0)
        patch.setattr(distil, "_save", save_and_stop)
        student.build(results)


@pytest.mark.parametrize("checkpoint", ["its own", "damaged", "of version 1"])
def test_a_stopped_distillation_ends_with_the_same_weights(job, monkeypatch, caplog, checkpoint):
    student, results = job(3), job.results
    folder = student.output(results).parent
    student.build(results)
    whole = loaded(student, results).model.state_dict()
    shutil.rmtree(folder)
    stop_after_a_save(student, results, monkeypatch)
    assert not (folder / WEIGHTS).exists()
    if checkpoint == "damaged":
        (folder / "checkpoint.npz").write_bytes(b"PK")
    elif checkpoint == "of version 1":
        shutil.copy(SAMPLE, folder / "checkpoint.npz")
    with caplog.at_level("INFO"):
        student.build(results)
    assert ("resuming after 1 steps" in caplog.text) == (checkpoint != "damaged")
    assert not (folder / "checkpoint.npz").exists()
    for name, value in loaded(student, results).model.state_dict().items():
        if not name.endswith("in_proj_bias"):  # Adam moves the keys' biases by rounding alone
            torch.testing.assert_close(value, whole[name], atol=2e-6, rtol=0)


def test_it_reads_neither_labels_nor_test_images(job, tmp_path):
    manifest, whole = job(1).data.output(job.results), loaded(job(1).whole, job.results)

    def loss(store):
        return distil.Distillation(whole, store).image_loss(np.random.default_rng(0))

    store = Store(manifest)
    write_split(tmp_path / "manifest.json", manifest, np.flatnonzero(~store.is_test), [0])
    other = Store(tmp_path / "manifest.json")
    other.labels = None
    assert loss(other) == loss(store)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_it_suits_a_gpu(job, precision):
    rng, store = np.random.default_rng(0), Store(job(1).data.output(job.results))
    with Elsewhere():
        whole = Backbone.load(job(1).whole.output(job.results).parent, torch.device(ELSEWHERE))
        whole.precision = precision
        student = distil.Distillation(whole, store)
        assert (student.image_loss(rng) + student.text_loss(rng)).isfinite()


def test_it_is_never_distilled_on_the_tested_dataset_and_ignores_its_caps(tmp_path):
    def student(dataset, **keys):
        plan = Plan({"preset": "quick"} | keys, tmp_path)
        return plan.run("zeroshot", dataset, "iid", 5, 0, compression="student").weights

    assert student("cifar100").key == student("cifar100", train_per_class=3, validation=0.2).key
    with pytest.raises(UserError, match="student_data: Table 9 tests on tinyimagenet"):
        student("tinyimagenet")
