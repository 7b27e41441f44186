"""From an archive to prepared images."""

import json
import os
import tarfile
import zipfile

import numpy as np
import pytest

from fedduet.check import stand_ins
from fedduet.core.errors import UserError
from fedduet.data.source import source
from fedduet.data.store import Store
from fedduet.data.stream import class_incremental
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan


def prepare(folder, name="cifar100", **config):
    plan = Plan({"preset": "paper", "archives": folder, "verify": False, **config}, folder / "out")
    return Store(ensure(plan.data(name), plan.results))


def corners(store):
    return np.array([store.image(row).getpixel((0, 0)) for row in range(len(store))])


def test_cifar100_keeps_a_random_sample_unless_told_to_take_the_first(tmp_path):
    stand_ins.cifar100(tmp_path / "deep" / "er")
    store = prepare(tmp_path, train_per_class=2, test_per_class=9)
    assert set(corners(store)[~store.is_test, 1]) == {0, 1, 2}
    store = prepare(tmp_path, train_per_class=2, test_per_class=9, sample="first")
    red, green, _ = corners(store).T
    assert (red == store.labels).all()
    assert set(green[~store.is_test]) == {0, 1}
    assert store.classes[7] == "thing 7"
    assert [store.manifest[key] for key in ("n_train", "n_test", "official")] == [200, 200, False]


def test_validation_scores_held_out_training_images_and_no_test_image(tmp_path):
    stand_ins.cifar100(tmp_path, train=8, test=1)
    store = prepare(tmp_path, validation=0.25)
    assert (store.manifest["n_train"], store.manifest["n_test"]) == (600, 200)
    assert len(set(store.names)) == 800  # a test image would repeat a training image's name
    with pytest.raises(UserError, match="0 to score"):
        prepare(tmp_path, validation=0.01)


def test_tiny_imagenet_follows_wnids_and_reads_greyscale(tmp_path):
    stand_ins.tiny_imagenet(tmp_path)
    store = prepare(tmp_path, "tinyimagenet")
    assert (corners(store) == store.labels[:, None]).all()
    assert store.classes[:2] == ["first n999", "first n998"]
    assert store.is_test.sum() == len(store) / 2 == 200


def test_the_demos_test_digits_are_never_trained_on(tmp_path):
    store = prepare(tmp_path, "digits", train_per_class=10, test_per_class=5)
    halves = [set(), set()]
    for row in range(len(store)):
        halves[int(store.is_test[row])] |= {
            h.tobytes() for h in np.hsplit(np.array(store.image(row)), 2)
        }
    assert min(map(len, halves)) > 400
    assert not halves[0] & halves[1]


def test_an_unofficial_archive_is_refused_unless_asked_for(tmp_path):
    stand_ins.cifar100(tmp_path)
    with pytest.raises(UserError, match=r"not the official archive.*verify=false"):
        prepare(tmp_path, verify=True)


def test_a_cut_archive_is_named_and_leaves_nothing(tmp_path):
    path = stand_ins.cifar100(tmp_path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"cannot read .*cifar-100-python.tar.gz as CIFAR-100"):
        prepare(tmp_path)
    left = [path.name for path in tmp_path.glob("out/store/images/**/*") if path.is_file()]
    assert left == ["attempt.json"]  # the note from which `status` reports the failure


@pytest.mark.parametrize("name", ["../out", "a/../../out", "/out", "..\\out", "C:/out"])
def test_a_member_that_leaves_its_folder_is_refused(tmp_path, name):
    with zipfile.ZipFile(stand_ins.tiny_imagenet(tmp_path), "a") as zipped:
        zipped.writestr(name, "")
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, name
    for file, member in (("cifar-100-python", tarfile.TarInfo(name)), ("dtd-r1.0.1", link)):
        with tarfile.open(tmp_path / f"{file}.tar.gz", "w:gz") as archive:
            archive.addfile(member)
    for dataset in ("tinyimagenet", "cifar100", "dtd"):
        with pytest.raises(UserError, match="leaves the archive's folder"):
            prepare(tmp_path, dataset)


def test_a_pickle_cannot_run_code(tmp_path):
    class Mischief:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    stand_ins.cifar100(tmp_path, meta=Mischief())
    with pytest.raises(UserError, match="should hold only arrays"):
        prepare(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_tasks_cut_the_class_order():
    first, second, third = class_incremental([5, 3, 1, 0, 2, 4, 6], 3)
    assert (first.classes, second.classes, third.classes) == ((5, 3, 1), (0, 2), (4, 6))
    assert (second.index, second.earlier, second.seen) == (1, (5, 3, 1), (5, 3, 1, 0, 2))


@pytest.mark.parametrize("name", ["cifar100", "tinyimagenet"])
def test_the_class_order_is_the_papers(shared, name):
    orders = json.loads((shared / "paper" / "class_orders.json").read_text())
    assert list(source(name).class_order) == orders[name]
