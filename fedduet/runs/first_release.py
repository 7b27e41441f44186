"""Finding finished runs under the keys that the first release gave them.

Built-in methods have kept those keys, through the ledger. Two kinds of run have not: those with
`mixed_precision: always`, and those of a user's method. Planning takes such a run as it stands.
"""

import json
import re
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from fedduet.core.identity import Unit, UserCode
from fedduet.core.source_code import METHODS, digest, imported_names, parse_file, source_hash
from fedduet.runs.jobs import Run

TRAIN_THEN = "fedduet.federation.train"


def as_stored(run: Run, results: Path) -> Run:
    """`run`, or the same run under its first key if only that has finished."""
    precisions: list[dict[str, Any]] = [{}]
    if run.half_on_cpu:
        always = {"mixed_precision": "always", "half_on_cpu": False}
        precisions.append(always | {"features": run.features and run.features.replaced(**always)})
    codes: list[dict[str, Any]] = [{}]
    if not run.files and (first := first_fingerprint(run.unit)):
        codes.append({"known_as": first})
    others = [run.replaced(**a, **b) for a, b in product(precisions, codes) if a or b]
    return next(
        (version for version in [run, *others] if others and version.output(results).exists()), run
    )


def first_fingerprint(unit: Unit) -> str | None:
    """Of a user's method, if the code that it builds on still computes what it did then."""
    if not unit.user_code or not all(module.startswith(METHODS) for module in unit.user_code):
        return None  # its key did not cover the user's other modules
    if any(re.search(rb"resblocks|_hook", m.path.read_bytes()) for m in unit.user_code.values()):
        return None  # the fast paths of that release bypassed changes to the backbone's modules
    if any(below.identity != _fingerprint(below.modules[-1], {}) for below in unit.built_on()):
        return None
    return _fingerprint(unit.modules[-1], unit.user_code)


def _fingerprint(top: str, code: UserCode) -> str | None:
    hashes, pending = {}, [TRAIN_THEN, top]
    while pending:
        if (module := pending.pop()) in hashes:
            continue
        if module in code:
            hashes[module] = source_hash(tree := parse_file(code[module].path), with_text=True)
            named = (METHODS, *imported_names(tree, METHODS))
            pending += [name for name in named if name in code or name in _modules()]
        elif module in _modules():
            hashes[module], imported = _modules()[module]
            pending += imported
        else:
            return None
    return digest(sorted(hashes.items()))


@cache
def _modules() -> dict[str, tuple[str, list[str]]]:
    """Each module's hash and imports in that release."""
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())
