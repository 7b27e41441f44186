"""A dataset is its content, whether it lies in its archive, unpacked, or in class folders."""

import shutil
import tempfile
from dataclasses import replace

import pytest

from fedduet.check import stand_ins
from fedduet.core.errors import UserError
from fedduet.core.files import sha256
from fedduet.data.content import content_digest
from fedduet.data.source import source
from fedduet.data.sources import cifar100
from fedduet.data.store import Store
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan


def prepared(folder, results, name="cifar100", **keys):
    data = Plan({"archives": folder, "train_per_class": None, **keys}, results).data(name)
    store = Store(ensure(data, results))
    images = [store.encoded(row) for row in range(len(store))]
    return data.key, [store.classes, store.labels.tolist(), store.names.tolist(), images], store


@pytest.fixture
def pin(monkeypatch, tmp_path):
    """A stand-in becomes the official CIFAR-100, and is also written as class folders."""
    names = sorted(["aquarium_fish", *(f"thing_{i}" for i in range(99))])
    path = stand_ins.cifar100(tmp_path / "packed", 1, 1, {"fine_label_names": names})
    with cifar100.read(path) as contents:
        for split in ("train", "test"):
            for entry in getattr(contents, split):
                (folder := tmp_path / "folders/any name" / split / names[entry.label]).mkdir(
                    parents=True
                )
                (folder / entry.name).write_bytes(entry.load())
                (folder / f"._{entry.name}").write_bytes(b"as macOS leaves it")
    with cifar100.read(path) as contents:
        right = content_digest(contents)

    def pinned(content=right):
        official = cifar100.SOURCE.archives[0].replaced(sha256=sha256(path))
        changed = replace(cifar100.SOURCE, archives=(official,), content=content)
        monkeypatch.setattr(cifar100, "SOURCE", changed)
        source.cache_clear()

    yield pinned
    source.cache_clear()


def test_a_copy_with_the_pinned_content_has_the_archives_key(pin, tmp_path, caplog):
    pin()
    shutil.unpack_archive(next(tmp_path.glob("packed/*")), tmp_path / "unpacked", filter="data")
    found = [
        prepared(tmp_path / own, tmp_path / f"r {own}") for own in ("packed", "unpacked", "folders")
    ]
    assert found[0][:2] == found[1][:2] == found[2][:2]
    assert [store.manifest["source"] for *_, store in found] == [
        ["cifar-100-python.tar.gz"],
        ["cifar-100-python/"],
        ["any name/"],
    ]
    assert "pinned" not in caplog.text


@pytest.mark.parametrize("change", ["pixels", "name", "label"])
def test_a_copy_that_differs_is_refused_or_marked(pin, tmp_path, change):
    pin()
    official = prepared(tmp_path / "folders", tmp_path)[0]
    (path,) = tmp_path.glob("folders/*/test/thing_7/c*")
    if change == "pixels":
        path.write_bytes(stand_ins.noise("other", size=(32, 32)))
    elif change == "name":
        path.rename(path.with_name("other.png"))
    else:
        (other,) = tmp_path.glob("folders/*/test/thing_8/c*")
        path.rename(other.with_name(path.name))
        other.rename(path.with_name(other.name))
    with pytest.raises(UserError, match="any name is not the official CIFAR-100"):
        prepared(tmp_path / "folders", tmp_path)
    key, _, store = prepared(tmp_path / "folders", tmp_path, verify=False)
    assert key != official
    assert not store.manifest["official"]


def test_an_official_archive_with_another_digest_warns_and_goes_on(pin, tmp_path, caplog):
    pin("0" * 64)
    assert len(prepared(tmp_path / "packed", tmp_path)[2]) == 200
    assert "is the official archive, but its content has the digest" in caplog.text


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("mtil", stand_ins.fine_grained),
        ("domainnet", stand_ins.domainnet),
        ("tinyimagenet", stand_ins.tiny_imagenet),
    ],
)
def test_every_dataset_reads_the_same_unpacked(name, write, tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    write(folder)
    packed = prepared(folder, tmp_path, name, verify=False)[1]
    while found := [p for p in folder.rglob("*") if p.suffix in (".zip", ".gz", ".tgz")]:
        options = {} if found[0].suffix == ".zip" else {"filter": "data"}
        shutil.unpack_archive(found[0], folder, **options)
        found[0].unlink()
    assert prepared(folder, tmp_path, name, verify=False)[1] == packed
    if name == "mtil":
        assert not Plan({"archives": folder}, tmp_path).data("dtd").archives[0].found
        assert (
            "dtd cannot be checked, so dtd-r1.0.1.tar.gz is downloaded" in capsys.readouterr().err
        )


def test_an_archive_is_inflated_beside_the_store_and_not_in_tmpdir(tmp_path, monkeypatch):
    stand_ins.cifar100(tmp_path / "packed", 1, 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert len(prepared(tmp_path / "packed", tmp_path, "cifar100", verify=False)[2]) == 200
