"""Downloads that resume after an interruption and are kept only if their checksum is right."""

import logging
from pathlib import Path

import requests
from tqdm import tqdm

from fedduet.data.jobs import Archive
from fedduet.errors import UserError
from fedduet.files import sha256

ATTEMPTS = 3


def build(job: Archive, results: Path) -> None:
    target = job.output(results)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(target.name + ".part")
    failures = {}
    for url in job.urls * ATTEMPTS:
        try:
            _fetch(url, partial)
        except requests.RequestException as error:
            failures[url] = str(error)
        else:
            if (found := sha256(partial)) == job.sha256:
                partial.replace(target)
                return
            partial.unlink()
            failures[url] = f"it sent a file with checksum {found}, not {job.sha256}"
        logging.getLogger(__name__).warning("%s: %s", url, failures[url])
    reasons = "".join(f"\n  {url}: {reason}" for url, reason in failures.items())
    raise UserError(
        f"cannot download {job.name}:{reasons}\n"
        "Call again to resume, or put the file in a folder and set archives=FOLDER."
    )


def _fetch(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if have and response.status_code == requests.codes.range_not_satisfiable:
            return  # nothing is left to send; the checksum decides
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            have = 0
        size = have + int(response.headers.get("Content-Length", 0))
        with (
            partial.open("ab" if have else "wb") as file,
            tqdm(total=size, initial=have, unit="B", unit_scale=True, mininterval=5) as progress,
        ):
            for chunk in response.iter_content(1 << 16):
                progress.update(file.write(chunk))
