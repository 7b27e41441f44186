"""Downloads that resume after an interruption and are kept only if their checksum is right."""

import logging
import time
from pathlib import Path

import requests

from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError
from fedduet.core.files import naming, sha256
from fedduet.data.jobs import Archive

log = logging.getLogger(__name__)
PAUSES = (2.0, 10.0)
"""Seconds before each further pass over the mirrors. A pass that gains ground is not counted."""
CRAWL, PATIENCE = 200_000, 30.0
"""In the first pass, a host is left for the next if it sends fewer bytes a second for so long."""


def build(job: Archive, results: Path, compute: Compute = AUTO) -> None:
    target = job.output(results)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(target.name + ".part")
    failures, pauses, furthest = {}, list(PAUSES), _size(partial)
    may_crawl = set(job.urls[-1:])
    while True:
        for url in job.urls:
            if not (failure := _attempt(url, partial, job, url in may_crawl)):
                partial.replace(target)
                return
            log.warning("%s: %s", url, failure)
            failures[url] = failure
        may_crawl = set(job.urls)
        if _size(partial) > furthest:
            furthest = _size(partial)
        elif pauses:
            time.sleep(pauses.pop(0))
        else:
            reasons = "".join(f"\n  {url}: {reason}" for url, reason in failures.items())
            raise UserError(
                f"cannot download {job.name}:{reasons}\nCall again to resume. Or fetch it by hand, "
                f"and put it at {target}, or in any folder with archives=FOLDER."
            )


def _attempt(url: str, partial: Path, job: Archive, may_crawl: bool) -> str | None:
    """What went wrong, if anything."""
    try:
        _fetch(url, partial, job.name, may_crawl)
    except requests.RequestException as error:
        return str(error)
    if (found := sha256(partial)) != job.sha256:
        partial.unlink()
        return f"it sent a file with checksum {found}, not {job.sha256}"
    return None


def _fetch(url: str, partial: Path, name: str, may_crawl: bool) -> None:
    have = _size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if have and response.status_code == requests.codes.range_not_satisfiable:
            return  # nothing is left to send; the checksum decides
        response.raise_for_status()
        # Before the file is opened, or an error page would replace hours of download.
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise requests.RequestException("it sent a web page, not the file")
        if response.status_code != requests.codes.partial_content:
            have = 0
        size, due = have + int(response.headers.get("Content-Length", 0)), 0.0
        started, had = time.monotonic(), have
        try:
            with partial.open("ab" if have else "wb") as file:
                for chunk in response.iter_content(1 << 16):
                    have += file.write(chunk)
                    spent = time.monotonic() - started
                    if spent > PATIENCE and not may_crawl and have - had < CRAWL * spent:
                        rate = (have - had) / spent / 1000
                        raise requests.RequestException(f"it sends only {rate:.0f} kB a second")
                    if time.monotonic() > due:
                        due, done = time.monotonic() + 10, have / max(size, have)
                        log.info("%s: %d MB", name, have / 1e6, extra={"done": done})
        except requests.RequestException:
            raise
        except OSError as error:
            raise naming(error, partial) from None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
