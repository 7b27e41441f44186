"""Each reader on its sample, downloaded from a server on loopback. DomainNet's is synthetic."""

import io
import threading
import tracemalloc
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import open_clip
import pytest
from PIL import Image

from fedduet.check import stand_ins
from fedduet.core.errors import UserError
from fedduet.core.files import sha256
from fedduet.data.jobs import Archive, Data
from fedduet.data.source import Entry, png, source
from fedduet.data.store import Store, write_store
from fedduet.pipeline.builder import ensure


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def prepare(name, folder, **caps):
        handler = partial(SimpleHTTPRequestHandler, directory=folder)
        with HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            paths = [next(folder.rglob(archive.name)) for archive in source(name).archives]
            site = f"http://127.0.0.1:{server.server_port}"
            copies = [
                Archive(name=p.name, sha256=sha256(p), urls=[f"{site}/{p.relative_to(folder)}"])
                for p in paths
            ]
            try:
                return Store(ensure(Data(name=name, archives=copies, **caps), tmp_path / "results"))
            finally:
                server.shutdown()

    return prepare


def sizes(store):
    return tuple(store.manifest[name] for name in ("n_classes", "n_train", "n_test"))


def find(store, ending):
    (row,) = (row for row, name in enumerate(store.names) if name.endswith(ending))
    return row, store.classes[store.labels[row]], np.array(store.image(row))


def is_grey_rgb(pixels):
    return pixels.shape[2] == 3 and not np.ptp(pixels, axis=2).any()


def test_cifar100_and_tiny_imagenet(served, shared):
    caps = {"train_per_class": 2, "test_per_class": 1}
    cifar, tiny = (served(name, shared / "data", **caps) for name in ("cifar100", "tinyimagenet"))
    assert (sizes(cifar), cifar.classes[1]) == ((100, 200, 100), "aquarium fish")
    assert (sizes(tiny), tiny.classes[0]) == ((200, 400, 200), "Egyptian cat")


def test_flowers102_counts_from_one_and_trains_on_validation_too(served, shared):
    store = served("flowers102", shared / "data")
    assert sizes(store) == (10, 50, 30)
    assert (store.classes[0], store.classes[9]) == ("pink primrose", "globe thistle")
    assert set(Counter(store.labels).values()) == {8}


def test_pets_has_gaps_in_its_ids_and_an_rgba_png_named_jpg(served, shared):
    store = served("oxfordpets", shared / "data")
    assert sizes(store) == (10, 33, 26)
    assert store.classes[:3] == ["Abyssinian", "american bulldog", "Bengal"]
    row, breed, pixels = find(store, "Abyssinian_5")
    assert (store.is_test[row], breed, pixels.shape[2]) == (True, "Abyssinian", 3)
    assert "Abyssinian_34" not in store.names


def test_food101_has_a_greyscale_image(served, shared):
    store = served("food101", shared / "data")
    _, dish, pixels = find(store, "1375816")
    assert (sizes(store), dish) == ((10, 51, 30), "bread pudding")
    assert is_grey_rgb(pixels)


def test_caltech101_is_nested_and_gives_30_a_class_without_the_background(served, shared):
    store = served("caltech101", shared / "data")
    assert sizes(store) == (10, 300, 28)
    assert set(Counter(store.labels[~store.is_test]).values()) == {30}
    assert store.classes[:5] == [
        "off-center face",
        "centered face",
        "leopard",
        "motorbike",
        "airplane",
    ]
    assert is_grey_rgb(find(store, "car_side/image_0001.jpg")[2])
    assert len(set(store.names)) == 328


def test_dtd_trains_on_validation_too(served, shared):
    store = served("dtd", shared / "data")
    assert (sizes(store), store.classes[0]) == ((10, 60, 30), "banded")


def test_the_five_sets_follow_each_other_with_classes_of_their_own(served, shared):
    store = served("mtil", shared / "data", train_per_class=1, test_per_class=1)
    tasks = store.tasks(5)
    assert [task.classes for task in tasks] == [tuple(range(i, i + 10)) for i in range(0, 50, 10)]
    firsts = [store.classes[task.classes[0]] for task in tasks]
    assert firsts == ["pink primrose", "Abyssinian", "apple pie", "off-center face", "banded"]


def test_domainnet_follows_its_lists(served, tmp_path):
    store = served("domainnet", stand_ins.domainnet(tmp_path), train_per_class=1)
    assert store.classes == ["cello", "cell phone", "The Eiffel Tower", "t-shirt"]
    assert sizes(store) == (4, 23, 48)
    red, green, _ = np.array([store.image(row).getpixel((0, 0)) for row in range(len(store))]).T
    assert (red == 50 * store.labels).all()
    assert (green == 40 * store.parts).all()
    painting = store.tasks(6)[2]
    assert painting.classes == (0, 1, 2, 3)
    assert store.labels[store.task_rows(painting, test=False)].tolist() == [0, 1, 2]


def test_a_listed_image_that_is_absent_or_unreadable_is_named(served, tmp_path):
    listing = stand_ins.domainnet(tmp_path) / "sketch_test.txt"
    listing.write_text("sketch/cello/gone.jpg 0\n")
    with pytest.raises(UserError, match=r"sketch/cello/gone\.jpg"):
        served("domainnet", tmp_path)
    listing.write_text("sketch/cello/in_no_list.jpg 0\n")
    with pytest.raises(UserError, match=r"in_no_list\.jpg is not a readable image"):
        served("domainnet", tmp_path)


@pytest.mark.parametrize("shape", [(300, 451), (333, 225), (100, 400)])
def test_decoding_once_gives_the_backbone_the_same_pixels(tmp_path, shape):
    encoded = png(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    write_store(
        tmp_path / "manifest.json", [Entry("a", 0, lambda: encoded)], [], side=224, classes=["a"]
    )
    transform = open_clip.image_transform(224, is_train=False)
    stored = Store(tmp_path / "manifest.json").image(0)
    assert transform(stored).equal(transform(Image.open(io.BytesIO(encoded))))


def test_images_are_streamed_and_never_all_in_memory(tmp_path):
    encoded = png(np.zeros((64, 64, 3), np.uint8))
    entries = [Entry("a", 0, lambda: encoded)] * 4000
    tracemalloc.start()
    try:
        write_store(tmp_path / "manifest.json", entries, [], side=224, threads=2, classes=["a"])
        store = Store(tmp_path / "manifest.json")
        assert all(store.image(row).size == (64, 64) for row in range(0, 4000, 4))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "images.bin").stat().st_size / 6
