"""What users have stored must keep opening. Never regenerate a file in samples/; add a version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedduet.api import load_model
from fedduet.backbone import cache
from fedduet.backbone.anchors import read_anchors
from fedduet.backbone.cache import read_features
from fedduet.check.stored import Reference
from fedduet.core.errors import UserError
from fedduet.core.files import atomic
from fedduet.core.identity import read_ledger
from fedduet.data import sizes
from fedduet.data.store import Store
from fedduet.evaluation import jobs as inversion
from fedduet.evaluation.metrics import accuracies
from fedduet.federation.counts import Count, Counts
from fedduet.federation.record import Record
from fedduet.paper.measures import METRICS, Stored
from fedduet.pipeline import revisions
from fedduet.pipeline.progress import standing
from fedduet.runs import bundle
from fedduet.runs.checkpoint import Checkpoint
from tests.trial import read_owners

V1 = Path(__file__).parents[1].joinpath("samples") / "v1"
V2, V3 = V1.with_name("v2"), V1.with_name("v3")


def test_version_1_of_the_record():
    record = Record.read(V1 / "run" / "record.json")
    stored = json.loads((V1 / "run" / "record.json").read_text())
    read = record.model_dump(mode="json", exclude={"arrays_sha256"})
    assert {"format": "fedduet-record", "version": 1, **read} == stored
    record.check_arrays(V1 / "run" / "arrays.npz")
    assert accuracies(record.counts) == pytest.approx({"avg_acc": 33.0, "last_acc": 34.0})
    run = Stored(V1 / "run" / "record.json")
    assert METRICS["i2t_r1"].read(run, None) == pytest.approx(run.accuracy.steps[-1])
    assert METRICS["alignment"].read(run, "round/0") > 0
    assert run.array("final/routing").shape == (2, 6, 8)
    assert run.array("partition").sum() == 400


def test_version_1_of_a_stopped_run():
    saved = Checkpoint.read(V1 / "stopped" / "checkpoint.npz")
    assert (saved.task, saved.rounds, len(saved.facts["exchanges"])) == (1, 1, 4)
    assert set(saved.states) == {"server", "client/0", "client/1", "held/0", "held/1"}
    assert saved.states["server"]["0.weight"].sum().item() == pytest.approx(-4.75241)
    assert saved.arrays["task/0/image_to_text"].sum() == 50
    now = standing(V1 / "stopped" / "record.json")
    assert (now.state, now.done, now.reason[:18]) == ("failed", 2 / 3, "stopped by SIGTERM")


def test_version_1_of_a_saved_model_predicts_as_it_did(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "backbone")
    model = load_model(shutil.copy(V1 / "model" / "client0.npz", tmp_path))
    (guess,) = model.predict([V1 / "model" / "oak.png"])
    assert (guess.label, guess.probability) == ("lawn mower", pytest.approx(0.28975, abs=1e-4))


def test_version_1_of_the_inversion():
    arrays = inversion.FORMAT.read_arrays(V1 / "pictures.npz")
    assert arrays["originals"].shape == (16, 16, 16, 3)
    assert arrays["pictures"].shape == (4, 1, 16, 16, 3)
    stored = Stored(V1 / "pictures.npz")
    assert len(stored.scores((0, 0, 16), "ssim")) == 16
    assert np.isnan(stored.gain((0, 0, 16)))  # it has no strangers


def test_version_3_of_the_inversion():
    assert Stored(V3 / "scored_pictures.npz").gain((0, 1, 16)) == pytest.approx(0.5347, abs=1e-3)


def test_version_1_of_the_prepared_data():
    store = Store(V1 / "images" / "manifest.json")
    assert (len(store), store.classes[2], store.image(17).size) == (18, "oak tree", (16, 16))
    assert store.rows([2], test=True).tolist() == [11]
    assert read_owners(V1 / "owners.npz").tolist() == [0, 1, 0, 1, 0, 1, 0, 1, 0] + [-1] * 9
    assert read_features(V1 / "features" / "manifest.json", "mean11").shape == (18, 48)
    assert read_anchors(V1 / "anchors.npz").shape == (4, 16)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "record.json is damaged"),
        (lambda text: text.replace('"counts"', '"cuonts"'), "record.json is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99.*Update fedduet"),
    ],
)
def test_a_damaged_or_newer_record_is_named(tmp_path, damage, message):
    (tmp_path / "record.json").write_text(damage((V1 / "run" / "record.json").read_text()))
    with pytest.raises(UserError, match=message):
        Record.read(tmp_path / "record.json")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "table.tex").write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic(path) as scratch:
        scratch.write_text("half")
        raise OSError("disk full")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("table.tex", "old")]


def test_a_large_records_counts_are_small_and_are_checked(tmp_path):
    small = Record.read(V1 / "run" / "record.json")
    rows = [(i, j, c, c % 3, 2) for i in range(10) for j in range(i + 1) for c in range(1000)]
    run = small.run | {"partition": small.run["partition"] | {"clients": 1000, "tasks": 10}}
    data = small.data | {"classes_seen": [1] * 10, "n_test": 20_000}
    changes = {"counts": Counts(np.array(rows)), "run": run, "data": data}
    (large := small.model_copy(update=changes)).write(path := tmp_path / "record.json")
    assert path.stat().st_size < 5 * len(rows)
    assert Record.read(path) == large
    assert large.counts[1002] == Count(step=1, task=0, client=2, correct=2, total=2)
    path.write_text(path.read_text().replace("[[0,0,[0,", "[[0,0,[9999,"))
    with pytest.raises(UserError, match="impossible count"):
        Record.read(path)


def test_version_2_of_the_record_the_checkpoint_and_the_prepared_data():
    (path,) = V2.glob("bundle/runs/*/*/*/record.json")
    run = Stored(path)
    assert bundle.BUNDLE.read_json(V2 / "bundle" / "bundle.json") == {}
    assert [sum(c.total for c in run.record.counts if c.step == step) for step in (0, 1)] == [6, 12]
    assert METRICS["i2t_r1"].read(run, None) == pytest.approx(run.accuracy.steps[-1])
    assert -1 < METRICS["alignment"].read(run, 0) < 1
    assert len(Counts.read(Checkpoint.read(V2 / "checkpoint.npz").facts["counts"])) == 2
    whole, split = (Store(path) for path in sorted(V2.glob("images/*/manifest.json"), key=is_split))
    assert (len(whole), len(split), split.is_test.sum()) == (24, 12, 6)
    assert split.encoded(11) == whole.encoded(whole.names.tolist().index(split.names[11]))
    assert read_features(V2 / "features" / "manifest.json", "last4").shape == (24, 48)
    assert not cache.broken_file(V2 / "features" / "manifest.json")
    assert read_ledger(V2 / "mine.identity.json") == {"methods.mine": ("now", "before")}


def test_version_3_of_the_record_and_the_checkpoint():
    (path,) = V3.glob("runs/*/*/*/record.json")
    record = Record.read(path)
    record.check_arrays(path.with_name("arrays.npz"))
    assert (record.data["personal"], sum(count.total for count in record.counts)) == (False, 200)
    saved = Checkpoint.read(V3 / "checkpoint.npz")
    assert (saved.task, saved.rounds, "upload/0" in saved.states) == (0, 0, True)
    assert saved.facts["underway"]["traffic"] == {"down": 8448, "up": 8448}


def test_version_2_of_a_saved_model_and_version_1_of_the_pinned_revisions(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "backbone")
    model = load_model(shutil.copy(V3 / "client0.npz", tmp_path))
    (guess,) = model.predict([V1 / "model" / "oak.png"])
    assert (guess.label, guess.probability) == ("87", pytest.approx(0.02961, abs=1e-4))
    assert revisions.pinned("hf-hub:lab/tiny", V3) == "hf-hub:lab/tiny@" + "a" * 40


@pytest.mark.parametrize(
    ("name", "label", "probability"),
    [
        ("models2/fedweit", "29", 0.264476),
        ("models2/fedweit_idle", "29", 0.226511),  # a client that never had images
        ("models2/fed_cprompt", "91", 0.122316),
        ("models2/powder", "91", 0.183916),
        ("models3/powder", "91", 0.156204),
    ],
)
def test_saved_models_of_methods_that_have_changed(tiny_folder, tmp_path, name, label, probability):
    shutil.copytree(tiny_folder, tmp_path / "backbone")
    model = load_model(shutil.copy(V3 / f"{name}.npz", tmp_path))
    (guess,) = model.predict([V1 / "model" / "oak.png"])
    assert (guess.label, guess.probability) == (label, pytest.approx(probability, abs=2e-5))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"n_test": 100', '"n_test": 99', "not of 99 test images"),
        ('"tasks": 2', '"tasks": 3', "it has 2 tasks, and its run has 3"),
        ('"clients": 2', '"clients": 6', "lacks the counts of some of its 6 clients"),
    ],
)
def test_an_unsealed_record_must_fit_its_run(tmp_path, old, new, message):
    text = (V1 / "run" / "record.json").read_text()
    (tmp_path / "record.json").write_text(text.replace(old, new))
    with pytest.raises(UserError, match=message):
        Record.read(tmp_path / "record.json")


def test_an_unsealed_record_must_agree_with_its_arrays():
    record, (other,) = Record.read(V1 / "run" / "record.json"), V2.glob("bundle/**/arrays.npz")
    with pytest.raises(UserError, match="not of this run's clients and classes"):
        record.check_arrays(other)
    record.counts.array[0, 3] += 1
    with pytest.raises(UserError, match="contradict the record's counts"):
        record.check_arrays(V1 / "run" / "arrays.npz")


def is_split(manifest):
    return "images" in json.loads(manifest.read_text())


def test_version_2_of_the_inversion_and_version_1_of_the_sizes_and_the_references():
    assert Stored(V3 / "pictures.npz").gain((0, 1, 16)) == pytest.approx(0.5347, abs=1e-3)
    assert sizes.FORMAT.read_json(V3 / "sizes.json")["n_train"] == 50_000
    reference = Reference.read(V3 / "reference.json")
    assert reference.cases["skewed"]["scenario"] == "classes"
    assert len(reference.cases["skewed"]["values"]["arrays"]) == 2
