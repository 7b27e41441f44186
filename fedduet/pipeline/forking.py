"""Running `fedduet` commands in processes of their own, which share one import of torch.

A server imports the libraries, computes nothing, and forks for each command. Unlike the fork server
of `multiprocessing`, it does not run the caller's main script again.
"""

import gc
import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe

from fedduet.core.identity import method_unit
from fedduet.plugins.registry import method_names

THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
SLOW_IMPORTS = ("fedduet.cli", "fedduet.runs.train", "torch._dynamo")
Call = Callable[[Sequence[str]], int]
"""From a command's arguments to its exit status."""


@contextmanager
def forking(threads: int | None) -> Iterator[Call]:
    """The server starts at the first call."""
    ours, theirs = Pipe()
    servers: list[subprocess.Popen[bytes]] = []

    def call(arguments: Sequence[str]) -> int:
        if not servers:
            command = [sys.executable, "-m", __name__, str(number := theirs.fileno())]
            variables = os.environ | dict.fromkeys(THREAD_POOLS, str(threads))  # as Snakemake does
            # Otherwise asking whether there is a GPU would start CUDA, which no fork survives.
            variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
            servers.append(subprocess.Popen(command, env=variables, pass_fds=[number]))
            theirs.close()
        try:
            ours.send(list(arguments))
            return ours.recv()
        except EOFError:
            raise ChildProcessError("the process that starts the jobs has ended") from None

    try:
        yield call
    finally:
        ours.close()
        for server in servers:
            server.wait()  # an interrupted job is saving its checkpoint


def serve(caller: Connection) -> None:
    gc.set_threshold(200_000)  # importing torch makes millions of lasting objects
    for module in SLOW_IMPORTS:
        import_module(module)
    import_module("fedduet.backbone.clip").tokenizer()
    for method in method_names():
        method_unit(method).hashes()
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while arguments := caller.recv():
            if not (child := os.fork()):
                caller.close()
                _run(arguments)
            caller.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _run(arguments: list[str]) -> None:
    """It never returns to the server's loop."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    status, sys.argv = 1, ["fedduet", *arguments]
    try:
        runpy.run_module("fedduet", run_name="__main__")
        status = 0
    except SystemExit as ended:
        if isinstance(ended.code, str):
            print(ended.code, file=sys.stderr)
    finally:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
