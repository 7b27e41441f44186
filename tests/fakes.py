"""Made-up results, for testing what is done with them."""

import json

import numpy as np

from fedduet.core.files import sha256
from fedduet.core.seeds import derive
from fedduet.data.jobs import Sizes
from fedduet.data.sizes import FORMAT as SIZES
from fedduet.data.source import source_of
from fedduet.evaluation import jobs as inversion
from fedduet.federation.record import ARRAYS, FORMAT, Count, Record
from fedduet.paper.caption import as_text, describe
from fedduet.paper.frame import numbers
from fedduet.paper.measures import Results


def finish(order, scores=None, only=lambda job: True):
    """Give the order's jobs outputs. `scores(run)` is every task's accuracy after each step."""
    for job in filter(only, order.jobs.values()):
        path, rng = job.output(order.plan.results), derive(job.key)
        if isinstance(job, Sizes):
            sizes = {"n_classes": 100, "n_train": 1200, "n_test": 100}
            SIZES.write_json(path, {**sizes, "parts": [sizes] * 6})
        elif isinstance(job, inversion.Inversion):
            images = rng.integers(256, size=(48, 8, 8, 3), dtype=np.uint8)
            arrays = {"originals": images[:16], "pictures": images[16:32].reshape(4, 4, 8, 8, 3)}
            inversion.FORMAT.write_arrays(path, arrays | {"strangers": images[32:]})
        else:
            level = derive(job.method).integers(60, 90) - 3 * np.arange(job.steps)
            write_run(job, path, scores(job) if scores else level + rng.integers(4), rng)
    return order


def write_run(run, path, steps, rng):
    origin = source_of(run.data)
    steps = steps[: run.steps]
    tested = 1000 * run.partition.tasks
    scorers = run.partition.clients if run.evaluation == "full" else 1
    record = Record(
        key=run.key,
        run=run.model_dump(mode="json"),
        data={
            "label": origin.label,
            "stream": origin.stream,
            "n_train": 1200,
            "n_test": tested,
            "classes_seen": [100 * (i + 1) // len(steps) for i in range(len(steps))],
        },
        counts=[
            Count(step=i, task=j, client=c, correct=round(10 * score), total=1000)
            if c < scorers
            else Count(step=i, task=j, client=c, correct=0, total=0)
            for i, score in enumerate(steps)
            for j in range(i + 1)
            for c in range(run.partition.clients)
        ],
        exchanges=[{"bytes_up": 10 ** (len(run.method) % 5 + 6), "bytes_down": 0}],
        memory={"peak_bytes": 2**30 + len(run.method) * 2**26, "kind": "resident"},
        seconds={"training": 1},
        environment={"device": "An abacus", "precision": "float32", "python": "3", "libraries": {}},
    )
    arrays = {
        "partition": rng.integers(9, size=(run.partition.clients, 100)),
        "final/features": rng.normal(size=(40, 4)),
        "final/tasks": np.arange(40) % len(steps),
        "final/routing": rng.integers(1, 9, size=(len(steps), 12, 8)),
    }
    if (run.partition.scheme, run.partition.tasks) == ("iid", 5):  # where retrieval is read
        rounds = (
            f"round/{r}" for r in range(run.settings.get("rounds", 0)) if run.method == "fedduet"
        )
        for at in (*(f"task/{i}" for i in range(len(steps))), *rounds):
            arrays |= {
                f"{at}/{n}": rng.integers(1, 9, size=(1, 11))
                for n in ("image_to_text", "text_to_image")
            }
            arrays |= {f"{at}/{n}_sum": rng.random((1, 4)) for n in ("image", "text")}
            arrays[f"{at}/matched_sum"] = 10 * rng.random(1)
    FORMAT.write_arrays(path.with_name(ARRAYS), arrays)
    record.model_copy(update={"arrays_sha256": sha256(path.with_name(ARRAYS))}).write(path)


def rewrite(path, old, new):
    """Give a record another text, as if its run had written that."""
    text = path.read_text()
    assert old in text
    content = json.loads(text.replace(old, new))
    Record(**{name: content[name] for name in Record.model_fields}).write(path)


def measured(section, results):
    return section, numbers(section, results)


def caption(output):
    """All that is said beside a table, as plain text."""
    (section,), results = output.sections, Results(output.plan.results)
    return as_text(section, describe(section, numbers(section, results), results))
