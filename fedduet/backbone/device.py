"""Choosing the device and how to compute on it, and measuring its memory."""

import ctypes
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch

from fedduet.core import nvidia
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError

VARIABLE = "FEDDUET_DEVICE"


def choose_device(compute: Compute = AUTO) -> torch.device:
    """`auto` takes the device in $FEDDUET_DEVICE, or else a GPU if there is one."""
    wanted = os.environ.get(VARIABLE, "auto") if compute.device == "auto" else compute.device
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() or cards() else "cpu"
    if wanted.partition(":")[0] not in ("cpu", "cuda"):
        raise UserError(f"the device is {wanted!r}. Set it to auto, cpu, cuda or cuda:N.")
    device = torch.device(f"cuda:{compute.gpu}" if wanted == "cuda" else wanted)
    if device.type == "cuda":
        if not torch.cuda.is_available() and cards():
            raise _unusable("torch cannot reach it")
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"device is {wanted}, but torch sees no such GPU. Set device=cpu.")
        try:
            torch.cuda.set_device(device.index or 0)
            torch.ones(1, device=device).add(1).item()  # a build may lack this card's kernels
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _unusable(str(error).splitlines()[0]) from error
    return device


def cards() -> list[str]:
    """The name and driver version of each GPU, as the driver itself lists them."""
    return [] if nvidia.allowed() == [] else nvidia.query("name,driver_version")


def _unusable(reason: str) -> UserError:
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built for CPUs alone"
    return UserError(
        f"there is a GPU ({'; '.join(dict.fromkeys(cards()))}), but {reason}. This torch is "
        f"{build}. CUDA 13 needs driver 580 or newer, and a card from Turing on. For others, "
        "install another build: FEDDUET_TORCH=cu126 ./run fedduet doctor. Or set device=cpu."
    )


def half_precision(device: torch.device) -> torch.dtype:
    """bfloat16, or float16 on a GPU from before it. A CPU keeps float32."""
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


def reset_peak_memory(device: torch.device) -> int:
    """Returns the bytes in use, from which the peak starts."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return peak_memory(device)
    # Linux alone can reset it. Freed memory is handed back first, or its reuse would go unseen.
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return peak_memory(device)


def peak_memory(device: torch.device) -> int:
    """Bytes since the reset: the CUDA allocator's peak, or the process's resident peak."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
