"""The declared experiments cover the paper, and each thing that they vary matters."""

import hashlib
import json
from collections import Counter

import numpy as np
import open_clip
import pytest
import torch

from fedduet.backbone.clip import Backbone
from fedduet.backbone.fetch import save
from fedduet.backbone.pixels import Pixels
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.check.world import ARCHITECTURE
from fedduet.core.errors import UserError
from fedduet.evaluation.inversion import first_guess, invert
from fedduet.evaluation.jobs import FORMAT as INVERSION
from fedduet.paper import request
from fedduet.paper.experiments import TARGETS
from fedduet.paper.output import Output
from fedduet.paper.printed import printed, printed_values
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.runs.jobs import Run

PAPER_RUNS = 1125


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    return Output(Plan({"preset": "paper"}, tmp_path_factory.mktemp("results")), "report")


def test_the_paper_preset_plans_one_cell_for_every_printed_number(paper):
    specs = [spec for section in paper.sections for _, own in section.parts for spec in own]
    tables = [s for own in paper.sections if not own.drawing for _, ss in own.parts for s in ss]
    found = Counter(theirs.key for spec in tables if (theirs := printed(spec.key)))
    assert found == Counter(theirs.key for own in printed_values().values() for theirs in own)
    assert found.total() == 899
    for spec in specs:  # the released code stands beside the paper's one Fed-Duet
        as_printed = spec.key._replace(variant=spec.key.variant.removeprefix("released").strip(";"))
        assert printed(spec.printed_as) == printed(as_printed)


def test_the_printed_numbers_are_the_papers(shared):
    ours = (request.HERE / "reported.csv").read_bytes()
    assert ours == (shared / "paper" / "reported.csv").read_bytes()


def test_no_run_is_planned_twice(paper):
    assert sum(isinstance(job, Run) for job in paper.jobs.values()) == PAPER_RUNS
    jobs = {section.name: set(section.paths) for section in paper.sections}
    for name in ("table3", "table4", "table16", "table17", "table18"):
        others = [paper.jobs[path.split("/")[-2]] for path in jobs[name] - jobs["table1"]]
        expected = [] if name == "table16" else [("zeroshot", "authors")] * 3
        assert [(run.method, run.protocol) for run in others] == expected
    for name in ("figure2", "figure3", "figure5", "figure6", "figure7"):
        assert jobs[name] < jobs["table1"]
    for name in ("table5", "table6", *(f"table{n}" for n in range(10, 16))):
        assert jobs[name] & jobs["table1"], "a sweep's default is Table 1's run"


def test_a_preset_narrows_a_target_and_the_user_replaces_its_lists(tmp_path):
    def settings(name, **config):
        jobs = Output(Plan(config, tmp_path), name).jobs.values()
        return {(job.data.name, job.partition.scheme, job.partition.tasks) for job in jobs}

    assert settings("table12") == {("digits", "iid", 5)}
    assert settings("figure4") == {("digits", "iid", 10)}
    assert settings("table12", partitions="beta2", tasks=4) == {("digits", "beta2", 4)}
    assert settings("table2", datasets="cifar100", tasks=4) == {("digit_domains", "iid", 6)}
    assert settings("table8", preset="quick") == {("mtil", "iid", 5)}


def test_figure4_has_20_clients_and_table9_the_student(paper):
    jobs = {name: Output(paper.plan, name).jobs.values() for name in ("figure4", "table9")}
    assert {run.partition.clients for run in jobs["figure4"]} == {20}
    kinds = {(type(run.weights).__name__, run.method == "zeroshot") for run in jobs["table9"]}
    assert kinds == {("Student", False), ("Student", True), ("Pruned", True)}
    assert len({run.weights.key for run in jobs["table9"]}) == 2
    assert all(run.features.weights == run.weights for run in jobs["table9"] if run.features)


@pytest.fixture(scope="module")
def outcomes():
    return {}


SWEEPS = [part for target in TARGETS.values() for part in target.parts if part.arms[1:]]


@pytest.mark.parametrize("part", SWEEPS, ids=lambda part: part.id)
def test_each_swept_value_changes_what_is_computed(world, outcomes, part):
    settings = set()
    for arm in part.arms:
        trial = world.trial("fedduet", (8,), rounds=4, **arm.settings)
        settings.add(trial.settings)
        if trial.settings not in outcomes:
            computed = [trial.learn(2).logits(), trial.server.get("gate/0.weight", torch.zeros(1))]
            outcomes[trial.settings] = hashlib.sha256(
                b"".join(x.numpy().tobytes() for x in computed)
            ).digest()
    assert (
        len({outcomes[own] for own in settings})
        == len(settings)
        >= len(part.arms) - 2 * (part.id == "11a")
    )


def test_pruning_keeps_the_middle_blocks_of_both_towers(tmp_path, tiny_folder):
    def pruned(folder):
        plan = Plan({"backbone": f"local-dir:{folder}"}, tmp_path)
        run = plan.run("zeroshot", "digits", "iid", 5, 0, compression="pruned")
        path = ensure(run.weights, tmp_path)
        return Backbone.load(path.parent, torch.device("cpu")).model

    config = json.loads(json.dumps(ARCHITECTURE))
    config["vision_cfg"]["layers"], config["text_cfg"]["layers"] = 7, 5
    save(tmp_path / "deep", whole := open_clip.CLIP(**config), config, PREPROCESS)
    model = pruned(tmp_path / "deep")
    for ours, theirs, kept in ((model.visual, whole.visual, [2, 3, 4]), (model, whole, [2])):
        weights = [theirs.transformer.resblocks[i].mlp.c_fc.weight for i in kept]
        blocks = zip(ours.transformer.resblocks, weights, strict=True)
        assert all(block.mlp.c_fc.weight.equal(weight) for block, weight in blocks)
    with pytest.raises(UserError, match="cannot drop 4 blocks from a tower of 3"):
        pruned(tiny_folder)


def test_the_inversion_finds_a_picture_with_the_targets_feature(world):
    backbone = world.backbone()
    pixels, targets = (
        Pixels(world.store, backbone),
        torch.from_numpy(world.features["image"][[0, 50]]),
    )
    torch.manual_seed(0)
    pictures = invert(backbone, pixels, targets, torch.full((2, 3, 16, 16), 0.5), (1, 100))
    assert (pictures.shape, pictures.dtype) == ((2, 2, 16, 16, 3), np.uint8)

    def distance(images):
        return 1 - torch.cosine_similarity(backbone.image(pixels.finish(images)), targets)

    assert (
        distance(torch.from_numpy(pictures[:, 1]))
        < 0.1 * distance(torch.from_numpy(pictures[:, 0]))
    ).all()


def test_the_first_guess_is_the_known_image_with_that_feature_or_else_grey():
    torch.manual_seed(0)
    features, images = torch.eye(8)[:5], torch.randint(256, (5, 4, 4, 3), dtype=torch.uint8)
    guesses = first_guess(7 * torch.eye(8)[[3, 6]], features, images)
    shrunk = 0.5 + (images[3].permute(2, 0, 1) / 255 - 0.5) / 1.1
    torch.testing.assert_close(guesses[0], shrunk)
    assert (guesses[1] == 0.5).all()
    assert (first_guess(features, features[:0], images[:0]) == 0.5).all()


def test_the_attacker_knows_no_image_that_it_is_scored_on(tmp_path, tiny_folder, monkeypatch):
    known = []

    def watched(targets, features, images):
        known.extend(image.numpy().tobytes() for image in images)
        return first_guess(targets, features, images)

    monkeypatch.setattr("fedduet.evaluation.inversion.first_guess", watched)
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "device": "cpu"}
    job = Plan(config, tmp_path).inversion("digits", 0).replaced(steps=(1,))
    arrays = INVERSION.read_arrays(ensure(job, tmp_path))
    scored = {image.tobytes() for name in ("originals", "strangers") for image in arrays[name]}
    assert (len(scored), len(known)) == (80, 20)
    assert scored.isdisjoint(known)
