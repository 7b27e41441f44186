"""Finished work is checked, mended, moved and removed only on request."""

import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml

from fedduet import api
from fedduet.backbone import features
from fedduet.backbone.cache import read_features
from fedduet.backbone.clip import Backbone
from fedduet.check.world import tiny_model
from fedduet.cli import main
from fedduet.core.errors import Damaged, Stopped, UserError
from fedduet.core.files import locked
from fedduet.data.store import Store
from fedduet.federation.record import ARRAYS, Record
from fedduet.paper.due import write_request
from fedduet.paper.output import Output
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import Methods
from fedduet.runs import bundle
from fedduet.runs.damage import damaged
from fedduet.runs.train import Training
from tests import fakes
from tests.project import TABLE, copy_project, snakemake, store_backbone, wait_for


@pytest.fixture
def config(tiny_folder):
    return {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 3, "test_per_class": 1}


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each pass through the frozen tower."""
    sizes, plain = [], Backbone.frozen_features
    monkeypatch.setattr(
        Backbone, "frozen_features", lambda self, x: sizes.append(len(x)) or plain(self, x)
    )
    return sizes


def zero_second_half(path):
    with path.open("r+b") as file:
        size = path.stat().st_size
        file.seek(size // 2)
        file.write(bytes(size - size // 2))


def test_features_resume_after_a_stop(config, tmp_path, monkeypatch, passes):
    store = Store(ensure(Plan(config, tmp_path).data("digits"), tmp_path))
    backbone = Backbone(tiny_model(), torch.device("cpu"))
    features.write_features(whole := tmp_path / "whole/manifest.json", store, backbone)
    counting = Backbone.frozen_features

    def stopping(self, x):
        if sum(passes) >= 300:
            raise Stopped
        return counting(self, x)

    passes.clear()
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Backbone, "frozen_features", stopping)
        features.write_features(cut := tmp_path / "cut/manifest.json", store, backbone)
    assert not cut.exists()
    with cut.with_name("image.bin").open("ab") as file:
        file.write(b"half a row, as a kill leaves it")
    passes.clear()
    features.write_features(cut, store, backbone)
    assert sum(passes) == 400 - 256
    for name in ("image", "last4"):
        assert np.array_equal(read_features(cut, name), read_features(whole, name))


def test_the_last_blocks_tokens_are_open_clips():
    model, seen, pixels = tiny_model(), [], torch.rand(2, 3, 16, 16)
    cached = Backbone(model, torch.device("cpu")).frozen_features(pixels)
    for block in model.visual.transformer.resblocks:
        block.register_forward_hook(lambda _, given, out: seen.append(out[:, 0]))
    model.encode_image(pixels)
    expected = [seen[2], seen[1], seen[0], seen[0]]  # the tower has three blocks
    torch.testing.assert_close([cached[f"last{n}"] for n in (1, 2, 3, 4)], expected)


def test_another_cap_or_a_validation_split_reuses_features_and_images(config, tmp_path, passes):
    def cached(results, **keys):
        run = Plan(config | keys, results).run("fed_ridge", "digits", "iid", 2, 0)
        passes.clear()
        return run, read_features(ensure(run.features, results), "image")

    cached(tmp_path)
    _, larger = cached(tmp_path, train_per_class=4)
    assert sum(passes) == 100
    np.testing.assert_allclose(larger, cached(tmp_path / "apart", train_per_class=4)[1], atol=1e-5)
    run, _ = cached(tmp_path, train_per_class=4, validation=0.25)
    assert not passes
    assert not list(run.data.output(tmp_path).parent.glob("*.bin"))
    split, whole = (Store(data.output(tmp_path)) for data in (run.data, run.data.whole))
    assert (split.is_test.sum(), len(split)) == (100, 400)
    rows = {name: row for row, name in enumerate(whole.names[~whole.is_test])}
    assert all(split.encoded(i) == whole.encoded(rows[n]) for i, n in enumerate(split.names))
    cached(tmp_path, mixed_precision="always", train_per_class=2)
    assert sum(passes) == 300


def test_zero_shot_encodes_only_the_test_images_and_others_reuse_them(config, tmp_path, passes):
    plan = Plan(config, tmp_path)
    tested, whole = (plan.run(m, "digits", "iid", 2, 0).features for m in ("zeroshot", "fed_ridge"))
    features = read_features(ensure(tested, tmp_path), "image")
    is_test = Store(tested.data.output(tmp_path)).is_test
    assert sum(passes) == is_test.sum() < len(is_test)
    every = read_features(ensure(whole, tmp_path), "image")
    assert np.array_equal(every[is_test], features)
    assert sum(passes) == len(is_test)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "harm"),
    [("image.bin", zero_second_half), ("images.bin", zero_second_half), ("images.bin", os.remove)],
)
def test_a_damaged_cache_or_store_is_built_again(config, tmp_path, caplog, name, harm, version):
    first = api.train("fed_ridge", tasks=2, config=config, results=tmp_path)
    (path,) = tmp_path.glob(f"store/**/{name}")
    if version == 1:
        facts = json.loads((manifest := path.with_name("manifest.json")).read_text())
        manifest.write_text(json.dumps({k: v for k, v in facts.items() if k != "crc32"}))
    before = path.read_bytes()
    harm(path)
    second = api.train("fed_ridge", tasks=2, seed=1, config=config, results=tmp_path)
    assert f"{path} is damaged, so it is built again" in caplog.text
    assert (path.read_bytes(), second.steps) == (before, first.steps)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda r: r["counts"][0].update(correct=9999), "impossible count"),
        (lambda r: r["counts"][0].update(correct=-1), "impossible count"),
        (lambda r: r["counts"][0].update(client=5), "impossible count"),
        (lambda r: r["counts"][0].update(correct=9999, total=9999), "differ from step to step"),
        (lambda r: r["counts"].append(r["counts"][0]), "a count twice"),
        (lambda r: r.update(counts=r["counts"][:-5]), "not those of 5 tasks"),
        (lambda r: r.update(counts=r["counts"][::5]), "lacks the counts of some of its 5 clients"),
        (lambda r: r["counts"][0].update(correct=1), "changed since it was sealed"),
        (lambda r: r.pop("seal"), "changed since it was sealed"),
        (lambda r: r.update(key="0" * 16), "record of another run"),
    ],
)
def test_an_impossible_record_is_neither_tabulated_nor_imported(tmp_path, harm, message):
    order = fakes.finish(Output(Plan({"methods": "zeroshot"}, tmp_path), "table1"))
    bundle.export(order.jobs.values(), tmp_path, folder := tmp_path / "bundle")
    run = list(order.jobs.values())[-1]
    for path in (run.output(tmp_path), run.output(folder)):
        counts = Record.read(path).model_dump()["counts"]  # as version 1 has them
        harm(record := json.loads(path.read_text()) | {"counts": counts})
        path.write_text(json.dumps(record))
    assert damaged(run, tmp_path) == run.output(tmp_path)
    for use in (order.publish, lambda: bundle.take_in(folder, tmp_path / "other")):
        with pytest.raises(Damaged, match=message) as caught:
            use()
        assert "elete" not in str(caught.value)
    assert not (tmp_path / "other").exists()


@pytest.mark.process
def test_a_run_that_outlives_a_killed_snakemake_is_not_trained_again(config, tmp_path, tiny_folder):
    project = copy_project(tmp_path)
    store_backbone(project, tiny_folder)
    config |= {"methods": "fedclip", "partitions": "iid"}
    (project / "config.yaml").write_text(yaml.dump(config))
    command = [sys.executable, "-m", "snakemake", "--cores", "all", TABLE]
    with subprocess.Popen(command, cwd=project, stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: list(project.glob("results/runs/*/*/*/attempt.json")))
        first.send_signal(signal.SIGKILL)
    (path,) = wait_for(lambda: list(project.glob("results/runs/*/*/*/record.json")))
    before = path.read_bytes()
    snakemake(project, "--unlock")
    output = snakemake(project, "--rerun-incomplete")
    assert "it had finished" in output
    assert "round 1" not in output
    assert path.read_bytes() == before


def test_the_store_can_lie_elsewhere(config, tmp_path):
    config |= {"store": str(scratch := tmp_path / "scratch space")}
    result = api.train("zeroshot", config=config, results=tmp_path / "results")
    assert list(scratch.glob("images/digits/*/images.bin"))
    shutil.rmtree(scratch)
    assert api.train("zeroshot", config=config, results=tmp_path / "results") == result
    (tmp_path / "used/store").mkdir(parents=True)
    with pytest.raises(UserError, match=r"there is a store at .*used/store\. Move"):
        Plan(config, tmp_path / "used")


def test_clean_lists_what_is_unused_and_removes_it_only_when_told(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    results = tmp_path / "results"
    jobs = []
    for cap in (16, 3):
        plan = Plan({"methods": "zeroshot", "partitions": "iid", "train_per_class": cap}, results)
        (run,) = fakes.finish(Output(plan, "table1")).jobs.values()
        ensure(run.data, results)
        jobs += [run.data, run]

    def left(*flags):
        main(["clean", *flags])
        return [job.output(results).exists() for job in jobs]

    assert left() == left("--runs") == [True] * 4
    printed = capsys.readouterr().out
    assert [job.key in printed for job in jobs] == [False, False, True, True]
    assert " MB  results/" in printed
    assert left("--remove") == [True, True, False, True]
    for flags in ([], [jobs[1].key], ["0" * 16]):  # not confirmed; in use; unknown
        with pytest.raises(SystemExit):
            left("--remove", "--runs", *flags)
    assert left() == [True, True, False, True]
    assert left("--remove", "--runs", jobs[3].key) == [True, True, False, False]


def test_clean_asks_first_and_spares_trials_and_a_running_job(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    results, clean = tmp_path / "results", ["clean", "--remove", "--runs"]
    keys = {"methods": "fedclip", "partitions": "iid"}
    trials = fakes.finish(Output(Plan(keys, results), "tuned")).jobs
    (other,) = fakes.finish(Output(Plan(keys | {"clients": 2}, results), "table1")).jobs.values()

    def refused(answer):
        monkeypatch.setattr("builtins.input", lambda _: answer)
        with pytest.raises(SystemExit):
            main(clean)
        assert other.output(results).exists()

    refused("yes")
    with locked(other.lock(results)):
        refused("1")
    learn = Training.learn
    monkeypatch.setattr(Training, "learn", lambda *given: refused("2") or learn(*given))
    running = api.train("fedclip", tasks=1, config=config, results=results)
    main([*clean, other.key, running.record.key])
    assert {path.parent.name for path in results.glob(bundle.RUNS)} == set(trials)


def test_a_run_that_was_removed_is_due_again_though_its_table_is_there(tmp_path):
    output = fakes.finish(Output(Plan({"methods": "zeroshot"}, tmp_path), "table1"))
    os.utime(request := write_request(output), (0, 0))
    output.publish()
    assert write_request(output).stat().st_mtime == 0
    shutil.rmtree(next(iter(output.jobs.values())).output(tmp_path).parent)
    assert write_request(output) == request
    assert request.stat().st_mtime > 0


def test_import_names_a_conflict_and_keeps_its_own_run(tmp_path, caplog):
    for name, score in (("here", 50), ("there", 60)):
        output = Output(
            Plan({"methods": "zeroshot", "partitions": "iid"}, tmp_path / name), "table1"
        )
        (run,) = fakes.finish(output, lambda _, score=score: [score] * 5).jobs.values()
    bundle.export([run], tmp_path / "there", tmp_path / "bundle")
    assert bundle.take_in(tmp_path / "bundle", tmp_path / "here") == (0, 1, 0)
    assert re.search(rf"Conflict: .*{run.key}.* Avg 60\.00 .* Avg 50\.00", caplog.text)
    assert api.result(run.key, tmp_path / "here").avg_acc == 50


def test_export_mends_or_names_damage_in_its_bundle_and_clears_its_leftovers(tmp_path):
    output = fakes.finish(Output(Plan({"methods": "zeroshot"}, tmp_path), "table1"))
    first, second = output.jobs.values()
    (folder := tmp_path / "bundle").mkdir()
    (folder / ".bundle.json.0123.part").touch()
    assert bundle.export([first, second], tmp_path, folder) == (2, 0, 0)
    assert {path.name for path in folder.iterdir()} == {bundle.MARK, "runs"}
    first.output(folder).write_text("{")
    with pytest.raises(Damaged, match=first.key):
        bundle.export([second], tmp_path, folder)
    assert bundle.export([first, second], tmp_path, folder) == (1, 1, 0)
    assert bundle.take_in(folder, tmp_path / "other") == (2, 0, 0)


def test_embeddings_travel_only_for_the_figure_that_draws_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = {"methods": "fedduet", "partitions": "iid", "tasks": 5}
    fakes.finish(Output(Plan(keys), "table1"))
    figure = Output(Plan(keys, tmp_path / "there"), "figure6")

    def carry(target):
        main(["export", target, "--to=bundle", "--config", *(f"{k}={v}" for k, v in keys.items())])
        main(["import", "bundle", "--results=there"])

    carry("table1")
    with pytest.raises(UserError, match="run `fedduet export figure6`"):
        figure.publish()
    carry("figure6")
    figure.publish()
    assert len((tmp_path / "there/figure6.csv").read_text().splitlines()) == 41


def test_exported_runs_build_the_same_tables_with_nothing_else(config, tmp_path):
    config |= {"methods": ["zeroshot", "fedclip"], "partitions": "iid"}
    here, there, folder = tmp_path / "here", tmp_path / "there", tmp_path / "bundle"
    for method in config["methods"]:
        api.train(method, config=config, results=here)
    jobs = Output(Plan(config | {"seeds": [42, 1]}, here), "table1").jobs.values()
    assert bundle.export(jobs, here, folder) == (2, 0, 2)
    assert bundle.export(jobs, here, folder) == (0, 2, 2)
    assert not any(b"/tmp" in path.read_bytes() for path in folder.rglob("*.json"))
    (folder / "runs/notes.txt").write_text("not a run")
    assert bundle.take_in(folder, there) == (2, 0, 0)
    assert not bundle.outdated(folder, Methods())
    assert {p.name for p in there.rglob("*.*")} == {"record.json", ARRAYS, "imported.txt"}
    for table in ("table1", "table3", "table4"):
        rows = {} if table == "table1" else {"methods": "fedclip"}  # zero-shot would bring a row
        for results in (here, there):
            Output(Plan(config | rows, results), table).publish()
        assert (here / f"{table}.csv").read_text() == (there / f"{table}.csv").read_text()
    assert "Imported runs: 2 of 2." in (there / "table1.tex").read_text()

    before = {path: path.read_bytes() for path in here.glob("runs/*/*/*/*")}
    assert bundle.take_in(folder, here) == (0, 2, 0)
    assert {path: path.read_bytes() for path in here.glob("runs/*/*/*/*")} == before


@pytest.mark.parametrize("harm", ["pickle", "other arrays", "link", "moved", "no mark"])
def test_an_unsound_bundle_is_refused_whole(tmp_path, harm):
    order = fakes.finish(Output(Plan({"methods": "zeroshot"}, tmp_path), "table1"))
    bundle.export(order.jobs.values(), tmp_path, folder := tmp_path / "bundle")
    record = sorted(folder.glob(bundle.RUNS))[-1]
    assert Record.read(record)
    if harm == "pickle":
        record.with_name(ARRAYS).write_bytes(pickle.dumps([]))
    elif harm == "other arrays":
        shutil.copy(min(folder.glob(f"runs/*/*/*/{ARRAYS}")), record.parent)
    elif harm == "link":
        record.with_name(ARRAYS).unlink()
        record.with_name(ARRAYS).symlink_to(next(tmp_path.glob(f"runs/*/*/*/{ARRAYS}")))
    elif harm == "moved":
        (folder / "runs/zeroshot").rename(folder / "runs/fedduet")
    else:
        (folder / bundle.MARK).unlink()
    with pytest.raises(UserError, match=r"damaged|is a link|has no bundle\.json"):
        bundle.take_in(folder, tmp_path / "other")
    assert not (tmp_path / "other").exists()
