"""What a job asks of SLURM."""

import shlex
import subprocess
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

ONE_CARD = "gpu:1"
"""As `gres`. It is a text, so a group of runs does not add it up as it would a number of GPUs."""


@cache
def has_gpus() -> bool:
    """Whether any node has one. If SLURM does not say, it may."""
    command = ["sinfo", "--noheader", "--format=%G"]
    listed = subprocess.run(command, capture_output=True, text=True, check=False)
    return bool(listed.returncode) or "gpu" in listed.stdout


def card_request(resources: Mapping[str, Any]) -> str:
    """The `gres` of a job that needs a GPU, unless these resources of the profile ask for one."""
    named = resources.get("gpu_model") or resources.get("gpu")
    return "" if named or "--gpus" in str(resources.get("slurm_extra")) else ONE_CARD


class _Resources(dict[str, Any]):
    """Snakemake's are read by name, and as attributes."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)


def sbatch_options(resources: Mapping[str, Any], threads: int) -> list[str]:
    """What the plugin makes of these resources. It raises a WorkflowError if it refuses them."""
    from snakemake_executor_plugin_slurm import submit_string, utils, validation

    job = SimpleNamespace(resources=_Resources(resources), threads=threads)
    validation.validate_slurm_extra(job)
    places = {"account": "", "partition": ""}
    for name in places:
        if value := resources.get(f"slurm_{name}"):
            places[name] = f"--{name}={shlex.quote(str(value))}"
    labels = {"run_uuid": "doctor", "slurm_logfile": "/dev/null", "comment_str": "doctor"}
    call = submit_string.get_submit_command(job, places | labels | {"workdir": None})
    words = shlex.split(call + utils.set_gres_string(job))
    return words[words.index("--comment") + 2 :]  # without the job's name and log
