"""Entering in the ledger what tiny runs show to be unchanged, and checking what it claims."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fedduet.backbone.jobs import Anchors, DemoWeights, Features, Pruned, Weights
from fedduet.core.errors import UserError
from fedduet.core.identity import (
    LEDGER,
    LIBRARY,
    Entry,
    Unit,
    method_unit,
    read_ledger,
    write_ledger,
)
from fedduet.core.source_code import ROOT, source_hash, submodules
from fedduet.data.jobs import Data, Partition
from fedduet.data.source import PACKAGE
from fedduet.evaluation.jobs import Inversion
from fedduet.keep.versions import Bench, Described, Version, git
from fedduet.plugins.registry import Methods, method_names
from fedduet.runs.jobs import Models
from fedduet.runs.provenance import SOURCES, save_sources

FIRST_RELEASE = "55ca1be"
"""It had no ledger. Its fingerprints are the first identities."""
NO_EARLIER_VERSION = "no earlier version of it was found; name one with --since"
BUILDERS = (Partition, Weights, DemoWeights, Pruned, Features, Anchors, Inversion, Models)


def shipped_units() -> dict[str, Unit]:
    readers = [f"{PACKAGE}.{name}" for name in submodules(PACKAGE)] + ["fedduet.data.own"]
    units = [LIBRARY, *(Unit((kind.builder,)) for kind in BUILDERS)]
    units += [Unit((Data.builder, reader)) for reader in readers]
    return {unit.name: unit for unit in (*units, *map(method_unit, method_names()))}


def unlisted(units: Mapping[str, Unit]) -> dict[str, Unit]:
    def listed(unit: Unit) -> bool:
        entry = read_ledger(unit.ledger).get(unit.name)
        return bool(entry and entry.fingerprint == unit.fingerprint)

    return {name: unit for name, unit in units.items() if not listed(unit)}


def keep(methods: Methods, results: Path, since: str | None, accept_changes: bool) -> None:
    """The package's code comes first, since a user's method counts it by its identity."""
    users = [method_unit(name, methods.user_code(name)) for name in methods.files]
    differing = 0
    with _bench(methods) as bench:
        for units in (shipped_units(), {unit.name: unit for unit in users}):
            earlier = _earlier(bench, pending := unlisted(units), results, since)
            differences = _compare(bench, earlier)
            for name, unit in pending.items():
                if unit.user_code and name not in earlier and not since:
                    continue  # it has not been edited since it last ran
                difference = differences.get(name, NO_EARLIER_VERSION)
                print(f"changed {name}: {difference}" if difference else f"kept    {name}")
                if difference and not accept_changes:
                    differing += 1
                else:
                    _enter(unit, unit.fingerprint if difference else earlier[name].identities[name])
                    if unit.user_code:
                        save_sources(results, unit)
    save_sources(results, LIBRARY)  # for the next edit to be compared with
    if differing:
        raise UserError(
            f"{differing} of these cannot be kept, so their jobs will run again. If that is "
            "intended, nothing need be done; --accept-changes lists them under new identities."
        )
    print("The ledger is up to date.")


def _enter(unit: Unit, identity: str) -> None:
    listed = {} if unit.user_code else read_ledger(LEDGER)
    others = {name: listed[name] for name in shipped_units() if name in listed}
    write_ledger(unit.ledger, others | {unit.name: Entry(unit.fingerprint, identity)})


def check() -> None:
    """Each kept identity against the commit where it began, so that small steps cannot add up."""
    units, ledger = shipped_units(), read_ledger(LEDGER)
    if stale := [*unlisted(units), *(set(ledger) - set(units))]:
        raise UserError(f"the ledger is out of date for {', '.join(stale)}. Run `fedduet keep`.")
    kept = {name: e.identity for name, e in ledger.items() if e.fingerprint != e.identity}
    origins = defaultdict(list)
    for name, commit in _origins(kept).items():
        origins[commit].append(name)
    earlier: dict[str, Described] = {}
    with _bench(Methods()) as bench:
        for commit, names in origins.items():
            described = bench.describe(bench.revision(commit), _with_methods(names))
            if wrong := [name for name in names if described.identities.get(name) != kept[name]]:
                raise UserError(f"no commit has the identity that the ledger gives {wrong[0]}.")
            earlier |= dict.fromkeys(names, described)
        refuted = {name: found for name, found in _compare(bench, earlier).items() if found}
    if refuted:
        lines = "".join(f"\n  {name}: {found}" for name, found in refuted.items())
        raise UserError(f"the ledger claims equalities that tiny runs refute:{lines}")
    print(f"The ledger is up to date, and tiny runs bear out its {len(kept)} equalities.")


def _origins(kept: Mapping[str, str]) -> dict[str, str]:
    """The first commit whose ledger lists each identity as its own fingerprint."""
    found = dict.fromkeys(kept, FIRST_RELEASE)
    listing = git("log", "--follow", "--format=%H", "--name-only", "--", str(LEDGER)).split()
    for commit, path in zip(listing[::2], listing[1::2], strict=True):
        units = json.loads(git("show", f"{commit.decode()}:{path.decode()}"))["units"]
        begun = (name for name in kept if units.get(name, {}).get("fingerprint") == kept[name])
        found |= dict.fromkeys(begun, commit.decode())
    return found


def _earlier(
    bench: Bench, pending: Mapping[str, Unit], results: Path, since: str | None
) -> dict[str, Described]:
    """For each unit, the version that stored results or the ledger stand for."""
    if not pending:
        return {}
    if since:
        before = bench.describe(bench.revision(since, Path.cwd()), _with_methods(list(pending)))
        return {name: before for name in pending if name in before.identities}
    found: dict[str, Described] = {}
    left, ran = dict(pending), _identities_in_records(results)
    for version in _versions(bench, results):
        if not left:
            break
        before = bench.describe(version(), _with_methods(list(left)))
        ledgers = list(before.version.root.glob(f"fedduet/**/{LEDGER.name}"))
        for name in [name for name in left if name in before.identities]:
            then, listed = before.identities[name], read_ledger(LEDGER).get(name)
            edited = then != left[name].identity
            if left[name].user_code:  # the latest version is the only candidate
                del left[name]
                found |= {name: before} if edited else {}
                continue
            same_release = bool(ledgers) and read_ledger(ledgers[0]).get(name) == listed
            if (listed and then == listed.identity) or (
                same_release and edited and then[:16] in ran
            ):
                del left[name]
                found[name] = before
    return found


def _versions(bench: Bench, results: Path) -> Iterator[Callable[[], Version]]:
    """The latest first: those that jobs saved, then the commit that last changed the ledger."""
    for path in sorted(results.glob(f"{SOURCES}/*.zip"), key=lambda path: -path.stat().st_mtime):
        yield partial(bench.saved, path)
    if commit := git("log", "-1", "--format=%H", "--", str(LEDGER)).decode().strip():
        yield partial(bench.revision, commit, ROOT)


def _identities_in_records(results: Path) -> set[str]:
    found: set[str] = set()
    for path in results.glob("runs/*/*/*/record.json"):
        with suppress(ValueError, KeyError):  # damaged, or from the first release
            found.update(
                json.loads(path.read_bytes())["environment"]["source"]["identities"].values()
            )
    return found


def _compare(bench: Bench, earlier: Mapping[str, Described]) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for before in {old.version.name: old for old in earlier.values()}.values():
        names = [name for name, old in earlier.items() if old is before]
        print(f"Comparing tiny runs with those of {before.version.name}.", flush=True)
        differences = bench.differences(
            before, [n for n in _with_methods(names) if n in before.cases]
        )
        if "library" in names:
            differences["library"] = _library_difference(before.version, differences)
        found |= {name: differences[name] for name in names}
    return found


def _library_difference(before: Version, differences: Mapping[str, str | None]) -> str | None:
    """The library has no runs, and differs if an unedited method does, or most do."""
    methods = [name for name in differences if name.startswith("methods.")]
    changed = [name for name in methods if differences[name]]
    most = 2 * len(changed) > len(methods)
    blamed = (name for name in changed if most or not _own_files_differ(before, name))
    return next((f"{name} changed with it" for name in blamed), None)


def _own_files_differ(before: Version, name: str) -> bool:
    """Whether a method's difference may come from its own code, or a method that it extends."""
    files = Unit((f"fedduet.{name}",)).files()
    paths = (ROOT / file for file in files if file.startswith("fedduet/methods/"))
    return any(
        not (old := before.root / path.relative_to(ROOT)).exists()
        or source_hash(old.read_bytes()) != source_hash(path.read_bytes())
        for path in paths
    )


def _with_methods(names: list[str]) -> list[str]:
    methods = [name for name in shipped_units() if name.startswith("methods.")]
    return list(dict.fromkeys(names + methods * ("library" in names)))


@contextmanager
def _bench(methods: Methods) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as folder:
        yield Bench(Path(folder), methods)
