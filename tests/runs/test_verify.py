"""`fedduet verify`, and the report on a bundle."""

import re
import shutil

import pytest

from fedduet import api
from fedduet.check.verify import Compared, Verification, as_text
from fedduet.cli import main
from fedduet.core.source_code import ROOT
from fedduet.federation.record import Record
from fedduet.methods.fedclip import FedCLIP
from fedduet.paper.measures import Stored
from fedduet.pipeline.plan import Plan
from fedduet.runs import bundle
from fedduet.runs.jobs import Run


@pytest.fixture(scope="module")
def sent(tiny_folder, tmp_path_factory):
    """A bundle from another machine, and the key of its run."""
    folder = tmp_path_factory.mktemp("elsewhere")
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}
    record = api.train("fedclip", tasks=2, config=config, results=folder / "results").record
    bundle.export([Run.from_record(record.run)], folder / "results", folder / "sent")
    return folder / "sent", record.key


@pytest.fixture
def verify(sent, tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*words, key=sent[1], folder=sent[0]):
        """The exit code, and all that was printed."""
        code = 0
        try:
            main(
                [
                    "verify",
                    key,
                    f"--from={folder}",
                    *words,
                    "--config",
                    f"backbone=local-dir:{tiny_folder}",
                    "device=cpu",
                ]
            )
        except SystemExit as end:
            code = end.code
        return code, "".join(capsys.readouterr())

    return call


def test_a_run_is_trained_again_each_time_and_apart(verify, tmp_path, monkeypatch):
    code, printed = verify()
    assert code == 0
    assert printed.index("Estimated time") < printed.index("accuracy after task 2")
    assert "identical" in printed
    assert "Runs: 1 to do" in verify("--dry-run")[1]
    assert list(tmp_path.glob(f"results/verified/{bundle.RUNS}"))  # a dry run removes nothing
    assert not list((tmp_path / "results").glob(bundle.RUNS))

    monkeypatch.setattr("fedduet.evaluation.evaluator.Evaluator.score", every_answer_right)
    code, printed = verify()
    assert code == 3
    assert "differ by more than the tolerance, in: accuracy after task 1" in printed


def every_answer_right(evaluator, task, predictors, final):
    evaluator.forfeit(task.so_far)
    evaluator.counts.array[:, 3] = evaluator.counts.array[:, 4]
    return 100


def test_a_stop_within_a_task_compares_losses(verify, monkeypatch):
    code, printed = verify("--stop-after-round=1")
    assert code == 0
    assert re.search(r"in round 1 +(\S+) +\1 +\+0.000", printed)
    assert "in round 2" not in printed
    assert "accuracy after" not in printed

    honest = FedCLIP.train

    def train(self, client, message, shard, turn):
        upload = honest(self, client, message, shard, turn)
        turn.notes.update({name: 1.1 * value for name, value in turn.notes.items()})
        return upload

    monkeypatch.setattr(FedCLIP, "train", train)
    assert verify("--stop-after-round=1")[0] == 3


def test_a_difference_that_rounds_to_nothing_has_no_minus_sign():
    assert " +0.000 " in as_text([Compared("loss", 2.831, 2.831 - 1e-7, 0.1)])


def test_an_error_has_another_exit_code_and_trains_nothing(verify, sent, tmp_path):
    assert verify("--dry-run")[0] == 0
    code, printed = verify(key="0123456789abcdef")
    assert (code, "has the key '0123456789abcdef'" in printed) == (1, True)
    assert verify("--stop-after-round=0")[0] == 1

    shutil.copytree(sent[0], tmp_path / "changed")
    (path,) = (tmp_path / "changed").glob(bundle.RUNS)
    record = Record.read(path)
    record.run["settings"]["lr"] *= 2
    record.write(path)
    code, printed = verify(folder=tmp_path / "changed")
    assert (code, "another key" in printed) == (1, True)
    assert not list(tmp_path.glob("results/verified/runs"))


def test_every_measured_run_on_official_data_can_be_planned_from_its_record(tmp_path):
    plan = Plan({"preset": "paper"}, tmp_path)
    stored = [Stored(path) for path in (ROOT / "measured").glob(bundle.RUNS)]
    official = [run for run in stored if run.record.data["official"]]
    assert len(official) > 50
    for run in official:
        again = Verification(run, plan, None, None).run
        assert all(archive.urls for archive in again.data.archives)
        assert run.job.method != "zeroshot" or again.features.test_only


def test_the_report_on_a_bundle_shows_every_run_with_no_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = sorted((ROOT / "measured").rglob("*"))
    main(["report", str(ROOT / "measured")])
    assert sorted((ROOT / "measured").rglob("*")) == before
    page = (tmp_path / "results/bundles/measured.html").read_text("utf-8")
    for key in api.runs(ROOT / "measured")["key"]:
        assert f"fedduet verify {key}" in page
    assert "80.11 / 72.00" in page  # Fed-Duet in the small study, which is in none of the tables
    for table, value in (("table1", "78.90"), ("table20", "95.10")):
        shown = page[page.index(f'id="{table}"') :].partition("<h3")[0]
        assert re.search(rf">{value}</a><span[^>]*>1 of 3 seeds", shown)
    judged = re.findall(r">([^<]*)</span>\s*<details[^>]*><summary>0 of \d+ margins", page)
    assert set(judged) == {"one seed, negative"}  # so none of them is "not run"
    assert 'id="figure3_costs"' in page


def test_the_plain_report_shows_imported_runs_that_its_configuration_lacks(
    sent, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    main(["import", str(sent[0])])
    main(["report", "--config", "methods=zeroshot"])
    result = api.result(sent[1])
    assert f"{result.avg_acc:.2f} / {result.last_acc:.2f}" in (
        tmp_path / "results/partial.html"
    ).read_text("utf-8")


def test_help_leaves_out_what_only_snakemake_calls(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    listed = re.findall(r"(?m)^    (\w+) ", capsys.readouterr().out)
    assert "verify" in listed
    assert not {"build", "render"} & set(listed)
