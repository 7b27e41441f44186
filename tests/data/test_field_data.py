"""Datasets in the shapes that people have them in. Each is read as the plain one is, or refused."""

import io
import json
from itertools import product
from pathlib import Path

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from fedduet import api
from fedduet.backbone.clip import Backbone
from fedduet.backbone.pixels import Pixels
from fedduet.check import stand_ins
from fedduet.check.world import tiny_model
from fedduet.cli import main
from fedduet.core.errors import UserError
from fedduet.data.store import Store
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan

SYNSETS = {"bus": "n02924116", "lion": "n02129165", "train": "n04468005"}
NAMES = list(SYNSETS)
IMAGES = [
    {"name": name, "number": number, "synset": SYNSETS[name], "i": i, "id": f"p{number}{i}"}
    | {"split": "test" if i > 3 else "train", "domain": ("art", "photo")[i % 2]}
    for (number, name), i in product(enumerate(NAMES), range(6))
]
PLAIN = sorted((image["name"], image["split"], image["id"]) for image in IMAGES)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(image):
    """Its level says which image it is. The first has white in it."""
    pixels = np.full((8, 8), 10 * (6 * image["number"] + image["i"]), np.uint8)
    pixels[0, 0] = 255 * (image["id"] == "p00")
    return Image.fromarray(pixels)


def save(pattern, change=lambda picture: picture, images=IMAGES):
    for image in images:
        (path := Path(pattern.format(**image))).parent.mkdir(parents=True, exist_ok=True)
        change(picture(image)).save(path)


def write(path, header, line):
    Path(path).write_text(header + "".join(line.format(**image) + "\n" for image in IMAGES))


def stored(path, **options):
    plan = Plan({"datasets": [path], "data_options": {path: options}}, Path("results"))
    return Store(ensure(plan.data(plan.listed_datasets[0]), plan.results))


def seen(path, **options):
    store = stored(path, **options)
    levels = (divmod(store.image(row).getpixel((4, 4))[0] / 10, 6) for row in range(len(store)))
    return sorted(
        (store.classes[label], "test" if tested else "train", f"p{a:g}{b:g}")
        for label, tested, (a, b) in zip(store.labels, store.is_test, levels, strict=True)
    )


@pytest.mark.parametrize(
    "pattern",
    [
        "seg_{split}/{name}",
        "seg_{split}/seg_{split}/{name}",
        "{split}2017/{name}",
        "outer/inner/{split}/{name}",
        "{name}/{split}",
        "{split}/{synset}",
    ],
)
def test_folders(pattern):
    save(f"data/{pattern}/{{id}}.png")
    Path("data/LICENSE").write_text("For research.")
    Path(f"{next(Path('data').rglob('*.png'))}:Zone.Identifier").write_text("[ZoneTransfer]")
    assert seen("data") == PLAIN


@pytest.mark.parametrize("levels", ["domain/class", "split/domain/class", "domain/split/class"])
def test_folders_that_may_be_domains_need_one_key(levels):
    save("data/{" + levels.replace("class", "name").replace("/", "}/{") + "}/{id}.png")
    with pytest.raises(UserError, match=f"data_options: {{data: {{folders: {levels}}}}}"):
        seen("data")
    store = stored("data", folders=levels)
    assert (store.classes, store.manifest["stream"], store.parts.max()) == (NAMES, "domain", 1)
    if levels == "domain/class":
        assert stored("data", folders="class").classes == ["art", "photo"]
    else:
        assert seen("data", folders=levels) == PLAIN


@pytest.mark.parametrize("loose", ["test", "test/images", "seg_pred/seg_pred"])
def test_an_unlabelled_folder_is_passed_over_with_a_word(loose, capsys):
    save("data/train/{name}/{id}.png")
    save(f"data/{loose}/{{id}}.png")
    store = stored("data")
    assert (len(store), store.is_test.sum()) == (18, 3)
    assert f"data/{loose.split('/')[0]} has no labels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("path,label,data set", "images/{id}.png,{name},{split}"),
        ("path,label,Usage", "images/{id}.png,{name},Public_{split}"),
        ("class id,filepaths,labels,data set", "{number},images/{id}.png,{name},{split}"),
        ("path,label,split", "/content/drive/images/{id}.png,{name},{split}"),
        ("id,label,split", "{id},{name},{split}"),
        ("image_id,label,split", "{id}.png,{synset},{split}"),
    ],
)
def test_tables(header, line):
    save("images/{id}.png")
    write("data.csv", header + "\n", line)
    assert seen("data.csv") == PLAIN


def test_a_split_in_flags_in_paths_or_in_either_of_two_columns():
    save("images/{split}/{id}.png")
    write("data.csv", "path,label\n", "images/{split}/{id}.png,{name}")
    assert seen("data.csv") == PLAIN
    write("data.csv", "id,label,is_train\n", "{id},{name},{split}!")
    text = Path("data.csv").read_text()
    Path("data.csv").write_text(text.replace("train!", "TRUE").replace("test!", "0"))
    assert seen("data.csv") == PLAIN
    write("data.csv", "id,label,first,second\n", "{id},{name},{split},{split}")
    with pytest.raises(UserError, match=r"first or second. Set .*split_column: first"):
        seen("data.csv")
    assert seen("data.csv", split_column="second") == PLAIN
    assert stored("data.csv", split_column="none").is_test.sum() == 3


def test_an_id_that_fits_two_files_is_refused():
    save("a/{id}.png")
    save("b/{id}.jpg")
    write("data.csv", "id,label\n", "{id},{name}")
    with pytest.raises(UserError, match=r"line 2: p00 may be a/p00.png or b/p00.jpg"):
        seen("data.csv")


def as_windows_saves(text):
    return ("\ufeff" + text.replace("\n", "\r\n") + "\r\n").encode()


@pytest.mark.parametrize("saved", [str.encode, as_windows_saves])
def test_coops_json_and_list_files(saved):
    save("images/{name}/an {id}.png")
    lists = {"train": [], "val": [], "test": []}
    for image in IMAGES:
        entry = ["{name}/an {id}.png".format(**image), image["number"], image["name"]]
        lists["val" if image["i"] == 3 else image["split"]].append(entry)
    Path("split.json").write_bytes(saved(json.dumps(lists, indent=1)))
    assert seen("split.json") == PLAIN
    for split, entries in lists.items():
        lines = "".join(f"images/{path} {number}\n" for path, number, _ in entries)
        Path(f"things_{split}.txt").write_bytes(saved(lines))
    assert seen("things_train.txt") == PLAIN


@pytest.mark.parametrize("saved", [str.encode, as_windows_saves])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.csv", "label,name\n0,bus\n1,lion\n2,train\n"),
        ("names.csv", 'sep=;\n"0";"bus";\n"1";"lion";\n"2";"train";\n;;\n'),
        ("names.txt", "00 bus\n01 lion, king of beasts\n02 train\n"),
        ("names.csv", "name,label\nbus,0\nlion,1\ntrain,2\n"),
        ("names.txt", "bus\nlion\ntrain\n"),
        ("names.json", '{"0": "bus", "1": "lion", "2": "train"}'),
    ],
)
def test_codes_need_a_table_of_names(name, text, saved):
    save("data/{split}/{number}/{id}.png")
    with pytest.raises(UserError, match=r"'0' are codes.*class_names: FILE"):
        seen("data")
    Path(name).write_bytes(saved(text))
    assert seen("data", class_names=name) == PLAIN


def test_codes_may_be_the_names_but_none_may_be_left_out():
    save("data/{split}/{number}/{id}.png")
    assert stored("data", class_names="as_written").classes == ["0", "1", "2"]
    with pytest.raises(UserError, match="class_names gives no name for the label '2'"):
        seen("data", class_names={0: "bus", 1: "lion"})


def test_labels_that_differ_only_in_case_are_not_merged():
    save("images/{id}.png")
    write("data.csv", "id,label,split\n", "{id},{name},{split}")
    text = Path("data.csv").read_text()
    Path("data.csv").write_text(text.replace("bus", "Lion"))
    with pytest.raises(UserError, match="'Lion' and 'lion' differ only in case"):
        seen("data.csv")
    assert seen("data.csv", class_names={"Lion": "bus"}) == PLAIN


def deep(white, kind):
    rounded = (lambda x: x) if kind is np.float32 else np.rint
    return lambda image: Image.fromarray(rounded(np.asarray(image) / 255 * white).astype(kind))


@pytest.mark.parametrize(
    ("white", "kind"),
    [(255, np.uint16), (4095, np.uint16), (65535, np.uint16), (1, np.float32), (255, np.float32)],
)
def test_deep_images_look_as_their_8_bit_copies_do(white, kind):
    save("data/{split}/{name}/{id}.tif", deep(white, kind))
    assert seen("data") == PLAIN


def test_a_range_that_is_no_usual_one_needs_its_white_level(tiny_folder):
    save("data/{split}/{name}/{id}.tif", deep(7, np.float32))
    with pytest.raises(UserError, match=r"end at 7, so white is unknown.*white_level"):
        seen("data")
    assert seen("data", white_level=7) == PLAIN
    config = {"backbone": f"local-dir:{tiny_folder}", "data_options": {"data": {"white_level": 7}}}
    model = api.load_model(
        api.train("zeroshot", "data", tasks=1, save=True, config=config).models[0]
    )
    picture(IMAGES[9]).save("plain.png")
    ours, plain = model.predict(["data/train/lion/p13.tif", "plain.png"])
    assert ours[1:] == pytest.approx(plain[1:])


def test_parquet():
    about = {"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}}
    Path("repo/data").mkdir(parents=True)
    for split in ("train", "test"):
        rows = []
        for image in (image for image in IMAGES if image["split"] == split):
            picture(image).save(png := io.BytesIO(), "PNG")
            rows.append(
                {"image": {"bytes": png.getvalue(), "path": None}, "label": image["number"]}
            )
        table = pa.Table.from_pylist(rows).replace_schema_metadata(
            {"huggingface": json.dumps(about)}
        )
        pq.write_table(table, f"repo/data/{split}-00000-of-00001.parquet", row_group_size=5)
    assert seen("repo") == PLAIN
    Path("repo/data/test-00000-of-00001.parquet").write_text("a pointer, as Git LFS leaves it")
    with pytest.raises(UserError, match=r"cannot read .*test-00000.* as Parquet"):
        seen("repo")


def test_a_long_class_name_is_cut_as_open_clip_cuts_it():
    model, names = tiny_model(), ["cat", "ape" + ", with dark hair" * 30]
    backbone = Backbone(model, torch.device("cpu"))
    ours = backbone.text(backbone.words("a photo of a"), backbone.names(names))
    texts = open_clip.tokenize([f"a photo of a {name}." for name in names])
    torch.testing.assert_close(ours, model.encode_text(texts))


def test_a_backbone_that_squashes_is_refused_where_photographs_were_cropped():
    model = tiny_model()
    model.visual.preprocess_cfg = model.visual.preprocess_cfg | {"resize_mode": "squash"}
    backbone = Backbone(model, torch.device("cpu"))
    save("square/{name}/{id}.png", lambda image: image.resize((230, 230)))
    save("wide/{name}/{id}.png", lambda image: image.resize((300, 230)))
    assert Pixels(stored("square"), backbone).load([0]).shape == (1, 16, 16, 3)
    with pytest.raises(UserError, match="expects whole images"):
        Pixels(stored("wide"), backbone)


def test_caltechs_classes_have_clips_names(tmp_path):
    plan = Plan({"archives": stand_ins.fine_grained(tmp_path), "verify": False}, tmp_path)
    classes = Store(ensure(plan.data("caltech101"), tmp_path)).classes
    assert classes[:2] == ["off-center face", "centered face"]
    assert {"airplane", "stop sign"} < set(classes)


def test_the_data_command_shows_how_it_was_read(capsys):
    save("data/{split}/{domain}/{synset}/{id}.png")
    Path("data/README").touch()
    main(["data", "data", "--config", "data_options={data: {folders: split/domain/class}}"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"1 lion 4 2 a photo of a lion.", "art 3 6", "data/README"} <= set(lines)
    assert Image.open("results/data/data.png").size == (1000, 300)


def test_domains_with_an_images_folder_are_not_taken_for_classes():
    save("office/{domain}/images/{name}/{split}/{id}.png")
    with pytest.raises(UserError, match="folders: domain/class"):
        stored("office")
    assert seen("office", folders="domain/class/split") == PLAIN


def test_split_lists_beside_class_folders_are_not_passed_over():
    save("data/{name}/{id}.png")
    for split in ("train", "test"):
        lines = (
            f"{i['name']}/{i['id']}.png {i['number']}\n" for i in IMAGES if i["split"] == split
        )
        Path(f"data/{split}.txt").write_text("".join(lines))
    with pytest.raises(UserError, match=r"as in data/train\.txt"):
        stored("data")
    assert seen("data/train.txt") == PLAIN
    assert stored("data", folders="class").is_test.sum() == 3


def test_a_class_may_be_called_none():
    save("data/{number}/{id}.png")
    assert stored("data", class_names={"0": "None", "1": "null", "2": "x"}).classes == [
        "None", "null", "x",
    ]  # fmt: skip
