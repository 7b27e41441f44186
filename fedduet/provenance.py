"""Which source produced a run: a few hashes for its record, and a copy for `fedduet keep`."""

import hashlib
import json
import os
import zipfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedduet.files import atomic
from fedduet.identity import LIBRARY, identity, ledger_of, unit_fingerprint, unit_name
from fedduet.job import Job, with_inputs
from fedduet.source_code import METHODS, MOUNTED, ROOT, closure, locate, module_hash, read

SOURCES = "sources"


def provenance(job: Job) -> dict[str, Any]:
    """The identities in the keys of a job and its inputs, and the files behind them."""
    units = [LIBRARY, *(own.modules() for own in with_inputs([job]) if own.modules())]
    modules = sorted({module for unit in units for module in closure(*unit)})
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "fingerprint": unit_fingerprint(job.modules()),
        "identities": {unit_name(unit): identity(*unit)[:16] for unit in units},
        "files": {file_name(module): module_hash(module)[:8] for module in modules},
    }


def file_name(module: str) -> str:
    """As a message shows it. It does not say where a checkout or a user's project lies."""
    path = locate(module)
    assert path
    if module not in MOUNTED:
        return path.relative_to(ROOT).as_posix()
    depth = 1 if module.startswith(METHODS) else module.count(".") + 1 + (path.stem == "__init__")
    return "/".join(path.parts[-depth:])


def save_sources(results: Path, method: str | None = None) -> str:
    """Copy the package, and a user's `method`, to results/sources/NAME.zip. Returns NAME."""
    package = (p for p in (ROOT / "fedduet").rglob("*") if p.suffix in (".py", ".json", ".csv"))
    files = {path.relative_to(ROOT).as_posix(): path for path in package}
    own = []
    if (module := f"{METHODS}.{method}") in MOUNTED:
        for used in (name for name in closure(module) if name in MOUNTED):
            files[f"own/{file_name(used)}"] = MOUNTED[used]
            if used.startswith(METHODS):
                own.append(f"own/{file_name(used)}")
        if (ledger := ledger_of((module,))).exists():
            files[f"own/{ledger.name}"] = ledger
    contents = {name: read(path) for name, path in sorted(files.items())}
    contents["own.json"] = json.dumps(own).encode()
    name = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    if (path := results / SOURCES / f"{name}.zip").exists():
        os.utime(path)  # `keep` starts from the latest
    else:
        with atomic(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as copy:
            for member, content in contents.items():
                copy.writestr(member, content)
    return name
