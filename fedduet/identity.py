"""The identity of code: its fingerprint, or that of earlier code which gave the same results.

A unit is the code of one kind of job, such as the loop with one method. `fedduet keep` lists each
unit's fingerprint with its identity in a ledger. A fingerprint that is not listed is its own
identity, so an edit repeats exactly the jobs that use it.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fedduet.files import Format
from fedduet.source_code import (
    METHODS,
    MOUNTED,
    closure,
    digest,
    fingerprint,
    module_hash,
    submodules,
)

FORMAT = Format("fedduet-identities", 1)
LEDGER = Path(__file__).with_name("identities.json")
TRAIN = "fedduet.federation.train"
LIBRARY = (TRAIN, "fedduet.federation.training")
"""What all methods build on. It keeps its identity if every built-in method does."""

Unit = tuple[str, ...]


class Entry(NamedTuple):
    fingerprint: str
    identity: str


def unit_name(unit: Unit) -> str:
    """library, methods.fedprox, sources.cifar100, features, ..."""
    *_, package, module = unit[-1].split(".")
    if unit == LIBRARY:
        return "library"
    return f"{package}.{module}" if package in ("methods", "sources") else module


def method_unit(method: str) -> Unit:
    return TRAIN, f"{METHODS}.{method}"


def identity(*unit: str) -> str:
    if not unit:
        return fingerprint()
    now = unit_fingerprint(unit)
    entry = read_ledger(ledger_of(unit)).get(unit_name(unit))
    return entry.identity if entry and entry.fingerprint == now else now


def unit_fingerprint(unit: Unit) -> str:
    """A user's method counts fedduet's code by its identity, so that an upgrade repeats no run."""
    if unit[-1] not in MOUNTED:
        return fingerprint(*unit)
    modules, built_on = closure(*unit), units_below(unit)
    covered = {module for below in built_on for module in closure(*below)}
    hashes = [(module, module_hash(module)) for module in modules if module not in covered]
    return digest([hashes, sorted(identity(*below) for below in built_on)])


def units_below(unit: Unit) -> list[Unit]:
    """The library, and the built-in methods whose code or helpers a user's method imports."""
    used = {m for m in closure(*unit) if m.startswith(f"{METHODS}.") and m not in MOUNTED}
    built_in = [u for u in map(method_unit, submodules(METHODS)) if u[-1] not in MOUNTED]
    direct = [own for own in built_in if own[-1] in used]
    helpers = used - {module for own in direct for module in closure(*own)}
    return [LIBRARY, *direct, *(own for own in built_in if helpers & set(closure(*own)))]


def ledger_of(unit: Unit) -> Path:
    """That of a user's method lies beside its file."""
    path = MOUNTED.get(unit[-1])
    return path.with_suffix(".identity.json") if path else LEDGER


def read_ledger(path: Path) -> Mapping[str, Entry]:
    return _parsed(path, path.read_bytes()) if path.exists() else {}


@lru_cache
def _parsed(path: Path, content: bytes) -> Mapping[str, Entry]:
    with FORMAT.reading(path):
        units = FORMAT.check(path, json.loads(content))["units"]
        return {name: Entry(**entry) for name, entry in units.items()}


def write_ledger(path: Path, entries: Mapping[str, Entry]) -> None:
    FORMAT.write_json(path, {"units": {name: entries[name]._asdict() for name in sorted(entries)}})
