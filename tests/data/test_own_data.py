"""Folders and CSV files as people save them."""

import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

from fedduet.core.errors import UserError
from fedduet.data.store import Store
from fedduet.paper.output import Output
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from tests.trial import read_owners

CLASSES = ("cat", "Mésange", "R&D_50% <b>")
LINES = [
    "path,label,split,client",
    *(
        f"photos/{name}/{i}.JPG,{name},{'test' if i == 4 else 'train'},{'NS'[i % 2]}"
        for name in CLASSES
        for i in range(5)
    ),
]
PLAIN = "\n".join(LINES) + "\n"


@pytest.fixture
def photos(tmp_path):
    for number, name in enumerate(CLASSES):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for i in range(5):
            Image.new("RGB", (12, 8), (80 * number, 50 * i, 0)).save(folder / f"{i}.JPG")
    return tmp_path / "photos"


def planned(path, **config):
    plan = Plan({"datasets": path, "tasks": 3} | config, path.parent / "results")
    return plan, plan.data(plan.listed_datasets[0])


def prepared(path):
    plan, data = planned(path)
    return Store(ensure(data, plan.results))


def listed(photos, text, encoding="utf-8"):
    (path := photos.with_name("list.csv")).write_bytes(text.encode(encoding))
    return path


def test_a_folder_is_split_four_to_one_and_its_clutter_passed_over(photos):
    key = planned(photos)[1].key
    for name in (".DS_Store", "cat/.DS_Store", "cat/._0.JPG", "cat/Thumbs.db", "README.TXT"):
        (photos / name).write_text("clutter")
    (photos / "Mésange").rename(photos / unicodedata.normalize("NFD", "Mésange"))
    assert planned(photos)[1].key == key
    store = prepared(photos)
    assert store.classes == list(CLASSES)
    assert store.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4 + [0, 1, 2]
    assert store.is_test.sum() == 3


@pytest.mark.parametrize(("tested", "sizes"), [("Test", (3, 3)), ("val", (3, 3)), ("both", (6, 3))])
def test_split_folders(photos, tested, sizes):
    for i, split in enumerate(["train", *(["val", "test"] if tested == "both" else [tested])]):
        for name in CLASSES:
            (folder := photos.parent / "split" / split / name).mkdir(parents=True)
            shutil.copy(photos / name / f"{i}.JPG", folder)
    assert planned(photos.with_name("split"))[1].own.sizes == (3, *sizes)


def test_a_changed_image_repeats_the_runs_and_a_moved_folder_does_not(photos, tmp_path):
    plan, data = planned(photos)
    assert planned(shutil.copytree(photos, tmp_path / "moved" / "photos"))[1].key == data.key
    Image.new("RGB", (12, 8), "blue").save(photos / "cat" / "0.JPG")
    assert planned(photos)[1].key != data.key
    with pytest.raises(UserError, match="has changed since this job was planned"):
        data.build(plan.results)


SPELLINGS = {
    "semicolons": PLAIN.replace(",", ";"),
    "tabs": PLAIN.replace(",", "\t"),
    "Excel": "\ufeffsep=;\r\n" + PLAIN.replace(",", ";").replace("\n", ";;\r\n") + ";;;;;\r\n",
    "title and blank rows": "My photos, 2025\n\n" + PLAIN.replace("\n", "\n\n"),
    "headers": PLAIN.replace(LINES[0], " File Name ,CLASS,Split,Client"),
    "spaces and case": PLAIN.replace(",", ", ").replace("train", "Training "),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in LINES),
    "rows reversed": "\n".join([LINES[0], *LINES[:0:-1]]),
    "backslashes": PLAIN.replace("/", "\\").replace("photos", ".\\Photos").replace("JPG", "jpg"),
    "a drive": PLAIN.replace("photos/", "C:\\Users\\me\\photos\\"),
    "decomposed accents": unicodedata.normalize("NFD", PLAIN),
    "a label in two cases": PLAIN.replace("3.JPG,cat", "3.JPG,Cat"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_csv_as_people_save_it_is_the_same_dataset(photos, spelling):
    _, plain = planned(listed(photos, PLAIN))
    assert (plain.own.sizes, plain.own.sites) == ((3, 12, 3), 2)
    assert planned(listed(photos, SPELLINGS[spelling]))[1].key == plain.key


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label", "kind", "no header line with the columns path and label"),
        ("client", "label", "two columns called label"),
        ("cat/1.JPG", "cat/9.JPG", "line 3: there is no file photos/cat/9.JPG"),
        ("cat/1.JPG", "cat/0.JPG", "line 3: 0.JPG is listed already, at .* line 2"),
        ("1.JPG,cat", "1.JPG,", "line 3: the label is empty"),
        ("1.JPG,cat", "1.JPG,cat,tabby", "line 3 has more cells than the header"),
        ("1.JPG,cat,train", "1.JPG,cat,dev", "line 3: the split is 'dev'"),
        ("1.JPG,cat,train", "1.JPG,cat,", "line 3: the split is empty"),
        ("1.JPG,cat,train,S", "1.JPG,cat,train,", "line 3: the client is empty"),
        ("cat,test", "cat,train", "the label 'cat' has no test image"),
        (PLAIN, LINES[0], "has no images"),
    ],
)
def test_a_faulty_csv_is_refused_at_its_line(photos, old, new, message):
    with pytest.raises(UserError, match=message):
        planned(listed(photos, PLAIN.replace(old, new)))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(photos, encoding):
    with pytest.raises(UserError, match="Save it as CSV UTF-8"):
        planned(listed(photos, PLAIN, encoding))


def test_sites_become_the_clients_unless_partitions_are_set(photos):
    plan, data = planned(path := listed(photos, PLAIN), methods="zeroshot")
    (run,) = Output(plan, "table1").jobs.values()
    owners = read_owners(ensure(run.partition, plan.results))
    assert (run.partition.clients, owners.tolist()) == (2, [0, 1] * 6 + [-1] * 3)
    (run,) = Output(planned(path, methods="zeroshot", partitions="iid")[0], "table1").jobs.values()
    assert (run.partition.clients, run.data) == (5, data)
    with pytest.raises(UserError, match="sites needs a client column, and photos has none"):
        Output(planned(photos, partitions="sites")[0], "table1")


def test_domains_become_the_tasks_as_they_first_appear(photos):
    rows = (
        f"{line.rsplit(',', 2)[0]},{'night' if i % 5 < 2 else 'day'}"
        for i, line in enumerate(LINES[1:])
    )
    plan, data = planned(listed(photos, "\n".join(["path,label,domain", *rows])))
    assert {run.data.name for run in Output(plan, "table2").jobs.values()} == {"list"}
    store = Store(ensure(data, plan.results))
    assert data.own.domains == ("night", "day")
    assert [len(store.task_rows(task, test=False)) for task in store.tasks(2)] == [3, 6]


def test_photographs_are_stored_as_a_viewer_shows_them(photos):
    upright = Image.new("RGB", (12, 8), "white")
    upright.paste("black", (0, 0, 4, 8))
    exif = Image.Exif()
    exif[274] = 6
    folder, grey = photos / "cat", upright.convert("L")
    upright.rotate(90, expand=True).save(folder / "turned.jpeg", exif=exif, quality=100)
    grey.save(folder / "grey.PNG")
    upright.convert("CMYK").save(folder / "cmyk.jpg", quality=100)
    upright.convert("P").save(folder / "palette.gif")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 255 + 255).save(folder / "deep.png")
    clear = Image.new("RGBA", (12, 8), "black")
    clear.putalpha(ImageOps.invert(grey))
    clear.save(folder / "clear.png")

    store = prepared(photos)
    rows = [row for row, name in enumerate(store.names) if not name.endswith(".JPG")]
    assert len(rows) == 6
    for row in rows:
        np.testing.assert_allclose(np.asarray(store.image(row), float), upright, atol=3)


@pytest.mark.parametrize("kept", [0, 400])
def test_an_unreadable_image_is_named(photos, kept):
    (path := photos / "cat" / "2.JPG").write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"cat/2\.JPG is not a readable image"):
        prepared(photos)


def test_a_folder_named_after_a_known_dataset_stays_the_users(photos):
    assert planned(photos.rename(photos.with_name("CIFAR100")))[1].name == "own_cifar100"
