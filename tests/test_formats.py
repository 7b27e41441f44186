"""What users have stored must keep opening. Never regenerate a file in samples/; add a version."""

import json
from pathlib import Path

import pytest

from fedduet.backbone.anchors import read_anchors
from fedduet.backbone.features import read_features
from fedduet.data.partition import read_owners
from fedduet.data.store import Store
from fedduet.errors import UserError
from fedduet.evaluation.metrics import accuracies
from fedduet.federation.record import FORMAT, Record
from fedduet.files import atomic

V1 = Path(__file__).with_name("samples") / "v1"


def test_version_1_of_the_record():
    record = Record.read(V1 / "run" / "record.json")
    stored = json.loads((V1 / "run" / "record.json").read_text())
    assert {"format": "fedduet-record", "version": 1, **record.model_dump(mode="json")} == stored
    assert accuracies(record.counts) == pytest.approx({"avg_acc": 23.5, "last_acc": 19.0})
    assert FORMAT.read_arrays(V1 / "run" / "arrays.npz")["1/0/image_to_text_ranks"].shape == (100,)


def test_version_1_of_the_prepared_data():
    store = Store(V1 / "images" / "manifest.json")
    assert (len(store), store.classes[2], store.image(17).size) == (18, "oak tree", (16, 16))
    assert store.rows([2], test=True).tolist() == [11]
    assert read_owners(V1 / "owners.npz").tolist() == [0, 1, 0, 1, 0, 1, 0, 1, 0] + [-1] * 9
    assert read_features(V1 / "features.npz", "mean11").shape == (18, 48)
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
