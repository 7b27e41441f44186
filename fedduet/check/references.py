"""Running the reference cases, and boiling each result down to a few values that can be stored."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from fedduet.backbone import cache
from fedduet.backbone.jobs import WEIGHTS, DemoWeights, Features, Pruned, Student
from fedduet.check.cases import DATA_CASES, SCENARIOS, Case, as_before, method_cases, write_inputs
from fedduet.core.compute import Compute
from fedduet.core.job import Job
from fedduet.core.seeds import derive
from fedduet.data.jobs import Data, Sizes
from fedduet.data.store import Store
from fedduet.federation.examples import INFERENCE_BATCH, Examples
from fedduet.federation.record import ARRAYS, FORMAT, Record
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.runs.checkpoint import Checkpointer
from fedduet.runs.jobs import Models, Run
from fedduet.runs.train import Training

Values = dict[str, Any]
"""By name, a checksum of exact facts, or the `sketch` of some arrays."""
TOLERANCE = 1e-3
"""For a sketch. It moves this far if one array changes by about that share of its norm."""
ON_CPU = Compute("cpu", threads=1)
BY_COUNT = {"partitions": "classes2", "clients": 4}
BUILDER_CASES: dict[str, dict[str, Case]] = {
    "partition": {
        "skewed": {"scenario": "classes"},
        "ordered": {"scenario": "brief"},
        "even": {"scenario": "domains"},
        "sites": {"scenario": "domains", "keys": {"partitions": "sites"}},
        "capped": {"scenario": "classes", "keys": {"protocol": "authors", "clients": 3}},
        **{
            name: {"scenario": "classes", "keys": {"schedule": name, **BY_COUNT}}
            for name in ("own_order", "staggered", "joining")
        },
    },
    "features": {
        "squares": {"scenario": "classes"},
        "photographs": {"scenario": "tasks"},
        "cropped": {"scenario": "classes", "keys": {"protocol": "authors"}},
    },
    "own": {
        "folders": {"scenario": "brief"},
        "splits": {"scenario": "classes"},
        "list": {"scenario": "domains"},
        "validation": {"scenario": "classes", "keys": {"validation": 0.3}},
    },
}


def sketch(arrays: Mapping[str, Any]) -> list[float]:
    """Two random sums of each array's direction and the logarithm of its norm."""
    sums = np.zeros(2)
    for name, array in arrays.items():
        values = np.asarray(array, np.float64).ravel()
        norm = np.linalg.norm(values) + 1e-2  # so that an array of pure rounding counts as zero
        weights = derive("sketch", name).normal(size=(2, len(values) + 1))
        sums += weights @ np.append(values / norm, np.log(norm))
    return sums.round(6).tolist()


def checksum(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def difference(before: Values, now: Values) -> str | None:
    """The first value that is not the same up to rounding."""
    if "error" in now:
        return f"it ends in {now['error']}"
    for name, old in before.items():
        if isinstance(old, str) or name not in now:
            if now.get(name) != old:
                return f"its {name} differ"
        elif not np.allclose(old, now[name], rtol=0, atol=TOLERANCE):
            return f"its {name} differ by {np.abs(np.subtract(old, now[name])).max():.2g}"
    return None


class References:
    """The cases of any unit of code, run in a folder that holds their inputs."""

    def __init__(self, folder: Path, own_methods: Iterable[Path] = ()) -> None:
        write_inputs(folder)
        self._folder, self._results = folder, folder / "results"
        self._plan = Plan(
            {
                "preset": "paper",
                "backbone": f"local-dir:{folder / 'model'}",
                "archives": folder / "archives",
                "verify": False,
                "own_methods": list(own_methods),
                "optimisers": "original",
                "clients": 2,
            },
            self._results,
        )

    def outcomes(self, unit: str, known: Mapping[str, Case] | None = None) -> dict[str, Case]:
        """The unit's cases with their `values`. Those that are `known` stay as they are."""
        found = dict(known or {})
        for name, case in self.cases(unit).items():
            if name not in found:
                found[name] = case | {"values": self.values(unit, case)}
        return found

    def difference(self, unit: str, stored: Mapping[str, Case]) -> str | None:
        """The first way in which the present code departs from the stored cases' values."""
        usable = {name: case for name, case in stored.items() if "error" not in case["values"]}
        if stored and not usable:
            error = next(iter(stored.values()))["values"]["error"]
            return f"its earlier code could not run on the tiny inputs ({error})"
        for name, case in usable.items():
            if found := difference(case["values"], self.values(unit, case)):
                return f"in the case {name!r}, {found}"
        return None

    def cases(self, unit: str) -> dict[str, Case]:
        family, _, name = unit.rpartition(".")
        if unit == "library":
            return {}
        if family == "methods":
            return method_cases(self._plan.methods.declaration(name))
        if family == "sources":
            cases = DATA_CASES if name.startswith("digit") else {"whole": {}} | DATA_CASES
            if name == "cifar100":
                cases = cases | {"unpacked": {"archives": "unpacked"}}
            return {case: {"keys": keys} for case, keys in cases.items()}
        return BUILDER_CASES.get(unit, {"plain": {"scenario": "classes"}})

    def values(self, unit: str, case: Case) -> Values:
        try:
            job = self._job(unit, case)
            with ON_CPU.thread_limit():
                return self._of_run(job) if isinstance(job, Run) else self._of_output(job)
        except Exception as error:  # in code that has just been edited, anything may go wrong
            return {"error": f"{type(error).__name__}: {error}"}

    def _job(self, unit: str, case: Case) -> Job:
        family, _, name = unit.rpartition(".")
        if family == "sources":
            archives = self._folder / case["keys"].get("archives", "archives")
            return self._plan.varied(case["keys"] | {"archives": archives}).data(name)
        keys = SCENARIOS[case["scenario"]] | case.get("keys", {})
        if keys["datasets"].startswith("./"):
            keys["datasets"] = self._folder / keys["datasets"]
        plan = self._plan.varied(keys)
        dataset = plan.listed_datasets[0]

        def run(method: str, settings: Case) -> Run:
            swept = as_before(plan.methods.declaration(method).settings) | settings
            return plan.run(method, dataset, keys["partitions"], keys["tasks"], 3, swept=swept)

        if family == "methods":
            return run(name, case["settings"])
        duet = run("fedduet", {"rounds": 2, "lr": 4e-3, "eps": 1e-2, "pool_size": 8})
        crop_tests = duet.protocol == "authors"
        jobs: dict[str, Any] = {
            "own": duet.data,
            "sizes": plan.sizes(dataset),
            "partition": duet.partition,
            "fetch": duet.weights,
            "prune": Pruned(whole=plan.weights),
            "distil": Student(whole=plan.weights, data=duet.data, steps=3),
            "pretrain": DemoWeights(steps=4),
            "features": Features(data=duet.data, weights=duet.weights, crop_tests=crop_tests),
            "anchors": duet.anchors,
            "inversion": plan.inversion(dataset, 3).replaced(steps=(2, 3)),
            "saved": Models(run=duet),
        }
        return jobs[unit]

    def _of_output(self, job: Job) -> Values:
        path = ensure(job, self._results, ON_CPU)
        if isinstance(job, Data):
            store = Store(path)
            rows = [store.labels, store.parts, store.is_test, store.names]
            pixels = b"".join(store.image(row).tobytes() for row in range(len(store)))
            return {
                "classes": checksum(
                    [store.manifest[n] for n in ("classes", "class_order", "stream")]
                ),
                "rows": checksum([column.tolist() for column in rows]),
                "pixels": hashlib.sha256(pixels).hexdigest()[:12],
            }
        if isinstance(job, Features):
            names = cache.FORMAT.read_json(path)["widths"]
            return {
                f"{name} features": sketch({name: cache.read_features(path, name)})
                for name in names
            }
        if isinstance(job, Sizes):
            return {"numbers": checksum(json.loads(path.read_bytes()))}
        if path.suffix == ".json":
            weights = safetensors.numpy.load_file(path.with_name(WEIGHTS))
            if isinstance(job, DemoWeights | Student):
                # Adam moves the keys' biases by rounding alone.
                weights = {n: v for n, v in weights.items() if not n.endswith("in_proj_bias")}
            return {"sizes": checksum(json.loads(path.read_bytes())), "weights": sketch(weights)}
        with np.load(path) as stored:
            arrays = {n: v for n, v in stored.items() if n not in ("format", "version", "facts")}
        return {"arrays": sketch(arrays)}

    def _of_run(self, run: Run) -> Values:
        for needed in run.inputs():
            ensure(needed, self._results, ON_CPU)
        path = run.output(self._results)
        with Checkpointer(path.with_name("checkpoint.npz")) as checkpointer:
            training = Training(run, self._results, checkpointer, ON_CPU, vetting=False)
            training.finish()
            training.write(path)
        record, federation = Record.read(path), training.federation
        losses = {
            f"{number}/{client}/{name}": value
            for number, entry in enumerate(record.exchanges)
            for client, notes in entry["notes"].items()
            for name, value in notes.items()
        }
        held = {
            f"{client}/{name}": value.double()
            for client, state in enumerate(federation.clients)
            for name, value in state.items()
        }
        arrays = FORMAT.read_arrays(path.with_name(ARRAYS))
        if run.method != "zeroshot":  # after training, rounding may swap two close ranks
            arrays = {name: values for name, values in arrays.items() if "_to_" not in name}
        traffic = [entry | {"notes": None} for entry in record.exchanges]
        return {
            "losses": sketch(losses),
            "server's weights": sketch({n: v.double() for n, v in federation.server.items()}),
            "clients' weights": sketch(held),
            "test logits": sketch(_test_logits(training)),
            "test features and ranks": sketch(arrays),
            "bytes and participants": checksum(traffic),
            "counts": checksum(record.counts.packed()),
        }


def _test_logits(training: Training) -> dict[str, Any]:
    """Of each client's last model, in the evaluator's batches."""
    classes, found = training.tasks[-1].seen, {}
    stream = Examples(training.images, training.images.store.rows(classes, test=True))
    for client in range(len(training.federation.clients)):
        predict = training.federation.predictor(client, classes)
        batches = stream.batches(INFERENCE_BATCH)
        found[str(client)] = torch.cat([predict(batch).logits for batch in batches])
    return found


@contextmanager
def references(own_methods: Iterable[Path] = ()) -> Iterator[References]:
    """The tiny jobs report no progress, which would pass for that of a real one."""
    log = logging.getLogger("fedduet")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield References(Path(folder), own_methods)
    finally:
        log.setLevel(level)
