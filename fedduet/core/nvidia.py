"""What the environment and NVIDIA's driver say about GPUs, without torch."""

import os
import shutil
import subprocess
from itertools import takewhile

VISIBLE = "CUDA_VISIBLE_DEVICES"


def allowed() -> list[str] | None:
    """The GPUs that this process is confined to, or None if it is not confined."""
    if VISIBLE not in os.environ:
        return None
    names = (name.strip() for name in os.environ[VISIBLE].split(","))
    return list(takewhile(lambda name: name not in ("", "-1", "NoDevFiles"), names))


def query(fields: str) -> list[str]:
    """A line with these fields for each GPU that the driver lists."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    listed = subprocess.run(command, capture_output=True, text=True, check=False)
    return [] if listed.returncode else listed.stdout.splitlines()
