"""Finding the presets."""

from pathlib import Path

from fedduet.core.source_code import LAYOUT


def presets() -> dict[str, Path]:
    """By name. Those of the project in the working directory replace the package's."""
    paths = (path for home in (LAYOUT, Path()) for path in home.glob("workflow/presets/*.yaml"))
    return {path.stem.lower(): path for path in paths}
