"""`fedduet keep`: the user's word that an edit changes no result, which reference runs can refuse.

A reference stays as it is for as long as the code keeps its identity, so small steps cannot add up.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from fedduet.backbone.jobs import Anchors, DemoWeights, Features, Pruned, Student, Weights
from fedduet.check.references import References, references
from fedduet.check.stored import Reference, latest_reference, reference_file, short_hashes
from fedduet.core.errors import UserError, unknown
from fedduet.core.identity import LIBRARY, Entry, Unit, method_unit, read_ledger, write_ledger
from fedduet.core.source_code import submodules
from fedduet.data.jobs import Data, Partition, Sizes
from fedduet.data.source import PACKAGE
from fedduet.evaluation.jobs import Inversion
from fedduet.federation.record import Record
from fedduet.plugins.registry import Methods, method_names
from fedduet.runs.bundle import outdated
from fedduet.runs.jobs import Models

BUILDERS = (
    Sizes, Partition, Weights, DemoWeights, Pruned, Student, Features, Anchors, Inversion, Models,
)  # fmt: skip


def shipped_units() -> dict[str, Unit]:
    """The library comes last, since it has no cases of its own and is judged by the methods'."""
    readers = [f"{PACKAGE}.{name}" for name in submodules(PACKAGE)] + ["fedduet.data.own"]
    units = [Unit((kind.builder,)) for kind in BUILDERS]
    units += [Unit((Data.builder, reader)) for reader in readers]
    return {unit.name: unit for unit in (*units, *map(method_unit, method_names()), LIBRARY)}


def is_current(unit: Unit, reference: Reference | None) -> bool:
    return reference is not None and reference.identity == unit.identity


def keep(
    methods: Methods, results: Path, accept_changes: bool, trusted: Collection[str] = ()
) -> None:
    """The package's code comes first, since a user's method counts it by its identity."""
    if wrong := [name for name in trusted if name not in methods.files]:
        raise UserError(unknown("own method", wrong[0], methods.files))
    users = [method_unit(name, methods.user_code(name)) for name in methods.files]
    stale, files = set(outdated(results, methods)), set[str]()
    refused: dict[str, list[str]] = {}  # the units that differ, each with its edited files
    with references(methods.files.values()) as runs:
        for unit in (*shipped_units().values(), *users):
            before = latest_reference(unit, results)
            if unit.name.removeprefix("methods.") in trusted and before is None:
                before = _from_latest_run(unit, results)
            if is_current(unit, before):
                continue
            if before is None:
                print(
                    f"new     {unit.name}: it had no reference, so no earlier run is carried over"
                )
                _enter_anew(unit, runs, results)
                continue
            edited = [
                name for name, now in short_hashes(unit).items() if before.files.get(name) != now
            ]
            difference = runs.difference(unit.name, before.cases)
            if unit == LIBRARY:
                difference = _shared_difference(refused)
            if not difference:
                print(f"kept    {unit.name}", flush=True)
                files.update(edited)
                cases = runs.outcomes(unit.name, known=before.cases)
                _enter(unit, Reference(before.identity, short_hashes(unit), cases), results)
                continue
            print(f"changed {unit.name}: {difference}", flush=True)
            refused[unit.name] = edited
            if accept_changes:
                _enter_anew(unit, runs, results)
    _report(sorted(files), stale - set(outdated(results, methods)))
    if refused and not accept_changes:
        raise UserError(
            f"{len(refused)} of these cannot be kept, so their jobs will run again. If that is "
            "intended, add --accept-changes, and later edits are compared with this one."
        )


def check() -> None:
    """Raise an error unless the package's ledger is up to date, and all its references hold."""
    faults = []
    with references() as runs:
        for unit in shipped_units().values():
            if fault := fault_of(unit, runs):
                faults.append(f"\n  {unit.name}: {fault}")
    if faults:
        raise UserError(f"the ledger does not hold. Run `fedduet keep`.{''.join(faults)}")
    print("The ledger is up to date, and the reference runs give their stored values.")


def fault_of(unit: Unit, runs: References) -> str | None:
    reference = latest_reference(unit, Path())
    if reference is None or not is_current(unit, reference):
        return "it has been edited since it was last kept"
    return runs.difference(unit.name, reference.cases)


def _shared_difference(refused: dict[str, list[str]]) -> str | None:
    """The library has changed if a method differs, and has an edit in the library's files."""
    for name, edited in refused.items():
        if name.startswith("methods.") and LIBRARY.files().keys() & edited:
            return f"{name} changed with it"
    return None


def _enter_anew(unit: Unit, runs: References, results: Path) -> None:
    _enter(unit, Reference.of(unit, runs.outcomes(unit.name)), results)


def _enter(unit: Unit, reference: Reference, results: Path) -> None:
    """A user's ledger holds one method, and the package's all of its units."""
    shipped = shipped_units()
    listed = {name: entry for name, entry in read_ledger(unit.ledger).items() if name in shipped}
    write_ledger(unit.ledger, listed | {unit.name: Entry(unit.fingerprint, reference.identity)})
    reference.write(reference_file(unit, results))


def _from_latest_run(unit: Unit, results: Path) -> Reference:
    """A reference without cases, for a method whose runs are from before there were references."""
    paths = list(results.glob(f"runs/{unit.name.removeprefix('methods.')}/*/*/record.json"))
    latest = max(paths, key=lambda path: path.stat().st_mtime, default=None)
    source = Record.read(latest).environment.get("source") if latest else None
    if source:
        listed = [entry.identity for entry in read_ledger(unit.ledger).values()]
        for identity in (source["fingerprint"], *listed):
            if identity.startswith(source["identities"][unit.name]):
                return Reference(identity, source["files"], {})
    raise UserError(f"no run of {unit.name} in {results} says which code made it.")


def _report(files: Sequence[str], carried: Collection[Path]) -> None:
    if not files and not carried:
        print("No run is carried over.")
        return
    print("Edited:", *files, sep="\n  ")
    print(f"Runs that are carried over: {len(carried)}")
    for method, count in sorted(Counter(path.parts[-4] for path in carried).items()):
        print(f"  {method}: {count}")
    print(
        "This rests on your word that the edits change no result. Reference runs are tiny, and can "
        "only show that an edit does."
    )
