"""How a job's process treats host memory."""

import atexit
import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def collect_seldom() -> None:
    """Importing torch or planning a grid makes millions of objects that stay. Python would scan
    them for garbage again and again, and once more as it exits."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, so that a CPU's next step faults it in again.

    This holds for the whole process, so it is for jobs, and not for a caller of the library.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
