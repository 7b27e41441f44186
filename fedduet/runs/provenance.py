"""Which source produced a run, as a few hashes for its record."""

from datetime import UTC, datetime
from typing import Any

from fedduet.core.identity import LIBRARY, Unit
from fedduet.core.job import Job, with_inputs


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
