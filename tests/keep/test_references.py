"""The stored reference values hold, and they notice edits that change results."""

import json
import subprocess
import sys

import pytest
import torch

from fedduet.backbone.fetch import save
from fedduet.check.cases import method_cases
from fedduet.check.keep import fault_of, is_current, shipped_units
from fedduet.check.references import TOLERANCE, difference, references
from fedduet.check.stored import SHIPPED, Reference
from fedduet.federation.settings import TrainSettings
from fedduet.plugins.registry import Methods, method_names
from tests.project import copy_project, edit

UNITS = shipped_units()
HARMFUL = {
    "images transposed": (
        "sources.cifar100", "data/sources/cifar100.py", "(0, 2, 3, 1)", "(0, 3, 2, 1)"
    ),
    "beta ignored": ("partition", "data/splits.py", "(clients, beta))", "(clients, 0.5))"),
    "warm-up off by one": (
        "methods.fedclip", "federation/training.py", "(step + 1) / warmup", "step / warmup"
    ),
    "epochs ignored": (
        "methods.fedclip", "federation/training.py", "range(settings.epochs)", "range(1)"
    ),
    "test batch of 25": (
        "methods.moafcl", "federation/examples.py", "BATCH = 100", "BATCH = 25"
    ),
    "less privacy noise": (
        "methods.fed_moments", "methods/_privacy.py", "exact + sigma *", "exact + sigma / 10 *"
    ),
    "last upload not kept": (
        "methods.fedavg", "methods/fedavg.py", "if self.settings.keeps_last:", "if False:"
    ),
    "a weaker pull": (
        "methods.fed_cprompt", "methods/fed_cprompt.py", "pull = settings", "pull = 0.9 * settings"
    ),
    "no summary noise": (
        "methods.fedduet", "methods/fedduet/method.py", "self.settings.summary_noise", "0"
    ),
    "class renamed": ("sources.caltech101", "data/sources/caltech101.py", '"airplane",', '"bird",'),
}  # fmt: skip
DIFFERENCES = """
import json
import multiprocessing
import sys

import open_clip  # This takes seconds, so it is done once for all the forked processes.


def difference(project, unit):
    sys.path.insert(0, project)
    from fedduet.check.references import references
    from fedduet.check.stored import SHIPPED, Reference

    with references() as runs:
        return runs.difference(unit, Reference.read(SHIPPED / f"{unit}.json").cases)


with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(pool.starmap(difference, json.loads(sys.argv[1]), chunksize=1)))
"""


def stored(unit):
    return Reference.read(SHIPPED / f"{unit}.json")


@pytest.fixture(scope="module")
def runs():
    with references() as runs:
        yield runs


def test_the_ledger_and_the_references_are_of_the_code_as_it_is():
    assert {path.stem for path in SHIPPED.iterdir()} == set(UNITS)
    stale = [name for name, unit in UNITS.items() if not is_current(unit, stored(name))]
    assert not stale, "Run `fedduet keep`."


@pytest.mark.keep
@pytest.mark.parametrize("unit", sorted(set(UNITS) - {"library"}))
def test_the_code_gives_its_stored_values(runs, unit):
    assert all("error" not in case["values"] for case in stored(unit).cases.values())
    assert set(stored(unit).cases) >= set(runs.cases(unit)) != set()
    assert fault_of(UNITS[unit], runs) is None


@pytest.mark.keep
@pytest.mark.parametrize("unit", ["methods.fedavg", "methods.fed_cprompt"])
@pytest.mark.parametrize("towards", [-torch.inf, 0.0, torch.inf])
def test_the_most_sensitive_cases_leave_room_for_another_cpu(unit, towards, monkeypatch):
    """A change in the last bit of the backbone's weights stands in for other rounding."""

    def save_nudged(folder, model, *facts):
        for parameter in model.parameters():
            parameter.data = parameter.data.nextafter(torch.tensor(towards))
        save(folder, model, *facts)

    monkeypatch.setattr("fedduet.check.cases.save", save_nudged)
    monkeypatch.setattr("fedduet.check.references.TOLERANCE", TOLERANCE / 2)
    with references() as runs:
        assert runs.difference(unit, stored(unit).cases) is None


def test_every_setting_is_away_from_its_default_in_some_case():
    shared = set()
    for method in method_names():
        declaration = Methods().declaration(method)
        defaults, varied = declaration.settings().model_dump(), set()
        for case in method_cases(declaration).values():
            settings = declaration.settings(**case["settings"]).model_dump()
            varied |= {name for name in settings if settings[name] != defaults[name]}
        assert set(defaults) - varied <= set(TrainSettings.model_fields), method
        shared |= varied
    assert set(TrainSettings.model_fields) <= shared


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"weights": [1.0004, -2.0], "counts": "abc", "new": [0, 0]}, None),
        ({"weights": [1.002, -2.0], "counts": "abc"}, "its weights differ by 0.002"),
        ({"weights": [float("nan"), -2.0], "counts": "abc"}, "its weights differ by nan"),
        ({"weights": [1.0, -2.0], "counts": "abd"}, "its counts differ"),
        ({"counts": "abc"}, "its weights differ"),
        ({"error": "KeyError: 'oh'"}, "it ends in KeyError: 'oh'"),
    ],
)
def test_only_rounding_counts_as_the_same(now, found):
    assert difference({"weights": [1.0, -2.0], "counts": "abc"}, now) == found


@pytest.fixture(scope="module")
def differences(tmp_path_factory):
    """What the references say of each harmful edit, made in a copy of the project of its own."""
    copies = []
    for unit, file, old, new in HARMFUL.values():
        project = copy_project(tmp_path_factory.mktemp("edited"))
        edit(project / "fedduet" / file, old, new)
        copies.append((str(project), unit))
    printed = subprocess.check_output([sys.executable, "-c", DIFFERENCES, json.dumps(copies)])
    return dict(zip(HARMFUL, json.loads(printed), strict=True))


@pytest.mark.keep
@pytest.mark.parametrize("name", HARMFUL)
def test_an_edit_that_changes_results_is_noticed(differences, name):
    assert "in the case" in differences[name]
    assert "it ends in" not in differences[name]
