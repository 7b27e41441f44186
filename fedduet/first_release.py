"""Finding finished runs under the keys that the first release gave them.

Built-in methods have kept those keys, through the ledger. Two kinds of run have not: those with
`mixed_precision: always`, and those of a user's method. Planning takes such a run as it stands.
"""

import json
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from fedduet.federation.jobs import Run
from fedduet.identity import identity, units_below
from fedduet.source_code import METHODS, MOUNTED, closure, digest, imports, module_hash

TRAIN = "fedduet.federation.train"
LIBRARY = (TRAIN, "fedduet.federation.training")


def as_stored(run: Run, results: Path) -> Run:
    """`run`, or the same run under its first key if only that has finished."""
    precisions: list[dict[str, Any]] = [{}]
    if run.half_on_cpu:
        always = {"mixed_precision": "always", "half_on_cpu": False}
        precisions.append(always | {"features": run.features and run.features.replaced(**always)})
    codes: list[dict[str, Any]] = [{}]
    if not run.files and (first := own_fingerprint(run.modules())):
        codes.append({"known_as": first})
    others = [run.replaced(**a, **b) for a, b in product(precisions, codes) if a or b]
    return next((own for own in [run, *others] if others and own.output(results).exists()), run)


def own_fingerprint(unit: tuple[str, ...]) -> str | None:
    """Of a user's method, if the code that it builds on still computes what it did then."""
    own = [module for module in closure(*unit) if module in MOUNTED]
    if not own or not all(module.startswith(METHODS) for module in own):
        return None  # its key did not cover the user's other modules
    for below in units_below(unit):
        then = (TRAIN, below[-1]) if below[-1].startswith(METHODS) else LIBRARY
        if identity(*below) != _fingerprint(then):
            return None
    return _fingerprint((TRAIN, unit[-1]))


def _fingerprint(modules: tuple[str, ...]) -> str | None:
    hashes, pending = {}, list(modules)
    while pending:
        if (module := pending.pop()) in hashes:
            continue
        if module in MOUNTED:
            hashes[module], imported = module_hash(module, with_text=True), imports(module)
        elif module in _modules():
            hashes[module], imported = _modules()[module]
        else:
            return None
        pending += imported
    return digest(sorted(hashes.items()))


@cache
def _modules() -> dict[str, tuple[str, list[str]]]:
    """Each module's hash and imports in that release."""
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())
