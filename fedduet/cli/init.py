"""Starting a study in a folder of the user's. Its Snakefile uses the installed rules."""

from pathlib import Path

from fedduet.core.files import atomic
from fedduet.core.source_code import LAYOUT

SNAKEFILE = """\
# Builds every table and figure with the rules of the installed fedduet: snakemake --cores all

from fedduet.workflow import RULES


configfile: Path(workflow.basedir) / "config.yaml"


include: RULES


rule all:
    default_target: True
    input:
        everything,
    localrule: True
"""
COPIED = (
    "config.yaml",
    "examples/*.py",
    "measured/**/*",
    "profiles/**/*",
    "workflow/profiles/**/*",
    "workflow/schemas/*",
)


def lay_out(folder: Path) -> list[Path]:
    """Write what is missing, and overwrite nothing. Returns the files that are there and differ."""
    sources = [path for pattern in COPIED for path in LAYOUT.glob(pattern) if path.is_file()]
    contents = {folder / source.relative_to(LAYOUT): source.read_bytes() for source in sources}
    contents[folder / "Snakefile"] = SNAKEFILE.encode()
    (folder / "workflow" / "presets").mkdir(parents=True, exist_ok=True)
    differing = []
    for path, content in contents.items():
        if not path.exists():
            with atomic(path) as scratch:
                scratch.write_bytes(content)
        elif path.read_bytes() != content:
            differing.append(path)
    return differing
