"""Entering in the ledger what tiny runs show to be unchanged, and checking what it claims."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fedduet.backbone.jobs import Anchors, DemoWeights, Features, Pruned, Weights
from fedduet.data.jobs import Data, Partition
from fedduet.data.source import PACKAGE
from fedduet.errors import UserError
from fedduet.evaluation.jobs import Inversion
from fedduet.federation.jobs import Models
from fedduet.identity import (
    LEDGER,
    LIBRARY,
    Entry,
    Unit,
    identity,
    ledger_of,
    method_unit,
    read_ledger,
    unit_fingerprint,
    unit_name,
    write_ledger,
)
from fedduet.keep.versions import Bench, Described, Version, git
from fedduet.provenance import SOURCES, file_name, save_sources
from fedduet.registry import method_names
from fedduet.source_code import METHODS, MOUNTED, ROOT, closure, source_hash, submodules

FIRST_RELEASE = "55ca1be"
"""It had no ledger. Its fingerprints are the first identities."""
BUILDERS = (Partition, Weights, DemoWeights, Pruned, Features, Anchors, Inversion, Models)


def shipped_units() -> dict[str, Unit]:
    readers = [f"{PACKAGE}.{name}" for name in submodules(PACKAGE)] + ["fedduet.data.own"]
    units: list[Unit] = [LIBRARY, *((kind.builder,) for kind in BUILDERS)]
    units += [(Data.builder, reader) for reader in readers]
    units += [unit for unit in map(method_unit, method_names()) if unit[-1] not in MOUNTED]
    return {unit_name(unit): unit for unit in units}


def unlisted(units: Mapping[str, Unit]) -> dict[str, Unit]:
    def listed(name: str, unit: Unit) -> bool:
        entry = read_ledger(ledger_of(unit)).get(name)
        return bool(entry and entry.fingerprint == unit_fingerprint(unit))

    return {name: unit for name, unit in units.items() if not listed(name, unit)}


def keep(results: Path, since: str | None, accept_changes: bool) -> None:
    """The package's code comes first, since a user's method counts it by its identity."""
    own = {unit_name(u): u for u in map(method_unit, method_names()) if u[-1] in MOUNTED}
    entered: list[str] = []
    differing: list[str] = []
    with _bench() as bench:
        for units in (shipped_units(), own):
            if not (pending := unlisted(units)):
                continue
            earlier = _earlier(bench, pending, results, since)
            differences = _compare(bench, earlier)
            for name, unit in pending.items():
                if name not in earlier:
                    differences[name] = "no earlier version of it was found; name one with --since"
                unedited = name in own and (name not in earlier and not since)
                if not unedited:
                    listed = _enter(unit, earlier, differences[name], accept_changes)
                    (entered if listed else differing).append(name)
    for method in [None, *(name.removeprefix("methods.") for name in own if name in entered)]:
        save_sources(results, method)  # for the next edit to be compared with
    if differing:
        raise UserError(
            f"{len(differing)} of these cannot be kept, so their jobs will run again. If that is "
            "intended, nothing need be done; --accept-changes lists them under new identities."
        )
    print("The ledger is up to date.")


def _enter(
    unit: Unit, earlier: Mapping[str, Described], difference: str | None, accept_changes: bool
) -> bool:
    name, now, ledger = unit_name(unit), unit_fingerprint(unit), ledger_of(unit)
    print(f"{'changed' if difference else 'kept':8}{name}" + f": {difference}" * bool(difference))
    if difference and not accept_changes:
        return False
    entry = Entry(now, now if difference else earlier[name].identities[name])
    others = read_ledger(ledger).items() if ledger == LEDGER else ()
    write_ledger(ledger, {n: own for n, own in others if n in shipped_units()} | {name: entry})
    return True


def check() -> None:
    """Each kept identity against the commit where it began, so that small steps cannot add up."""
    units, ledger = shipped_units(), read_ledger(LEDGER)
    if stale := [*unlisted(units), *(set(ledger) - set(units))]:
        raise UserError(f"the ledger is out of date for {', '.join(stale)}. Run `fedduet keep`.")
    kept = {name: own.identity for name, own in ledger.items() if own.fingerprint != own.identity}
    origins = defaultdict(list)
    for name, commit in _origins(kept).items():
        origins[commit].append(name)
    earlier: dict[str, Described] = {}
    with _bench() as bench:
        for commit, names in origins.items():
            described = bench.describe(bench.revision(commit), _with_methods(names))
            if wrong := [name for name in names if described.identities.get(name) != kept[name]]:
                raise UserError(f"no commit has the identity that the ledger gives {wrong[0]}.")
            earlier |= dict.fromkeys(names, described)
        refuted = {name: own for name, own in _compare(bench, earlier).items() if own}
    if refuted:
        lines = "".join(f"\n  {name}: {own}" for name, own in refuted.items())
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
            edited = then != identity(*left[name])
            if left[name][-1] in MOUNTED:  # the latest version is the only candidate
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
    """The library has no runs, and differs if an unedited method does, or most do."""
    found: dict[str, str | None] = {}
    for before in {own.version.name: own for own in earlier.values()}.values():
        names = [name for name, own in earlier.items() if own is before]
        print(f"Comparing tiny runs with those of {before.version.name}.", flush=True)
        own = bench.differences(before, [n for n in _with_methods(names) if n in before.cases])
        changed = [name for name in own if name.startswith("methods.") and own[name]]
        witnesses = [name for name in own if name.startswith("methods.")]
        edited = [name for name in changed if _own_files_differ(before.version, name)]
        most = 2 * len(changed) > len(witnesses)
        blamed = [name for name in changed if name not in edited or most]
        own["library"] = f"{blamed[0]} changed with it" if blamed else None
        found |= {name: own[name] for name in names}
    return found


def _own_files_differ(before: Version, name: str) -> bool:
    """Whether a method's difference may come from its own code, or a method that it extends."""
    modules = (m for m in closure(f"fedduet.{name}") if m.startswith(f"{METHODS}."))
    paths = (ROOT / file_name(module) for module in modules)
    return any(
        not (old := before.root / path.relative_to(ROOT)).exists()
        or source_hash(old.read_bytes()) != source_hash(path.read_bytes())
        for path in paths
    )


def _with_methods(names: list[str]) -> list[str]:
    methods = [name for name in shipped_units() if name.startswith("methods.")]
    return list(dict.fromkeys(names + methods * ("library" in names)))


@contextmanager
def _bench() -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as folder:
        yield Bench(Path(folder))
