"""Counting a dataset's prepared images, for Table 7."""

from pathlib import Path

from fedduet.core.compute import AUTO, Compute
from fedduet.core.files import Format
from fedduet.data import store
from fedduet.data.jobs import Sizes

FORMAT = Format("fedduet-sizes", 1)
FACTS = ("label", "official", "n_classes", "n_train", "n_test", "parts")


def build(job: Sizes, results: Path, compute: Compute = AUTO) -> None:
    manifest = store.FORMAT.read_json(job.data.output(results))
    FORMAT.write_json(job.output(results), {name: manifest[name] for name in FACTS})
