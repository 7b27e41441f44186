"""Which source produced a run: a few hashes for its record, and a copy for `fedduet keep`."""

import json
import os
import zipfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedduet.core.files import atomic
from fedduet.core.identity import LIBRARY, Unit
from fedduet.core.job import Job, with_inputs
from fedduet.core.source_code import METHODS, ROOT, digest, read

SOURCES = "sources"


def units_behind(job: Job) -> list[Unit]:
    return [LIBRARY, *(needed.unit for needed in with_inputs([job]) if needed.modules())]


def provenance(job: Job) -> dict[str, Any]:
    """The identities in the keys of a job and its inputs, and the files behind them."""
    units = units_behind(job)
    files = {name: value[:8] for unit in units for name, value in unit.files().items()}
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "fingerprint": job.unit.fingerprint,
        "identities": {unit.name: unit.identity[:16] for unit in units},
        "files": dict(sorted(files.items())),
    }


def save_sources(results: Path, unit: Unit) -> str:
    """Copy the package, and the unit's user code, to results/sources/NAME.zip. Returns NAME."""
    package = (p for p in (ROOT / "fedduet").rglob("*") if p.suffix in (".py", ".json", ".csv"))
    files = {path.relative_to(ROOT).as_posix(): path for path in package}
    places = {module: f"own/{unit.file_name(module)}" for module in unit.user_code}
    files |= {places[name]: module.path for name, module in unit.user_code.items()}
    if unit.user_code and unit.ledger.exists():
        files[f"own/{unit.ledger.name}"] = unit.ledger
    contents = {name: read(path) for name, path in sorted(files.items())}
    methods = [place for module, place in places.items() if module.rpartition(".")[0] == METHODS]
    contents["own.json"] = json.dumps(methods).encode()
    name = digest(contents)[:16]
    if (path := results / SOURCES / f"{name}.zip").exists():
        os.utime(path)  # `keep` starts from the latest
    else:
        with atomic(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as copy:
            for member, content in contents.items():
                copy.writestr(member, content)
    return name
