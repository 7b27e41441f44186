"""Pinning a hub's model to the revision at which a results folder first used it."""

import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from fedduet.backbone.jobs import CONFIG
from fedduet.core.errors import UserError
from fedduet.core.files import Format

FORMAT = Format("fedduet-revisions", 1)
NAME = "revisions.json"


def pinned(backbone: str, results: Path) -> str:
    """From hf-hub:ID, or hf-hub:ID@BRANCH, to hf-hub:ID@COMMIT."""
    if re.search("@[0-9a-f]{40}$", backbone):
        return backbone
    return _pins(results).get(backbone) or _in_records(backbone, results) or _latest(backbone)


def pin(backbone: str, source: str, results: Path) -> None:
    if backbone.startswith("hf-hub:") and source not in (backbone, _pins(results).get(backbone)):
        FORMAT.write_json(results / NAME, {"pins": _pins(results) | {backbone: source}})


def _pins(results: Path) -> dict[str, str]:
    path = results / NAME
    with FORMAT.reading(path):
        return dict(FORMAT.read_json(path)["pins"]) if path.exists() else {}


def _in_records(backbone: str, results: Path) -> str | None:
    """Imported runs bring their revision with them."""
    found = set()
    for path in results.glob("runs/*/*/*/record.json"):
        with suppress(ValueError, KeyError, TypeError):  # it is named when a target reads it
            weights = json.loads(path.read_bytes())["run"]["weights"]
            source = weights.get("whole", weights)["source"]
            if source.startswith(f"{backbone}@"):
                found.add(source)
    if len(found) > 1:
        listed = ", ".join(sorted(found))
        raise UserError(f"backbone: the runs have several revisions. Name one of {listed}.")
    return found.pop() if found else None


@cache
def _latest(backbone: str) -> str:
    """Without a network, the hub's library answers from its cache."""
    from huggingface_hub import hf_hub_download  # slow to import

    model, _, revision = backbone.removeprefix("hf-hub:").partition("@")
    try:
        config = hf_hub_download(model, CONFIG, revision=revision or None)
    except (OSError, ValueError) as error:
        raise UserError(
            f"backbone: cannot find {backbone} on the hub: {str(error).splitlines()[0]}\n"
            "Without a network, copy the model here and set backbone=local-dir:FOLDER."
        ) from None
    return f"hf-hub:{model}@{Path(config).parent.name}"
