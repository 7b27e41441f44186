"""A round's uploads while they wait for the server's merge."""

import tempfile
from pathlib import Path
from types import MappingProxyType

import safetensors.torch
import torch

from fedduet.federation.link import size
from fedduet.federation.state import Message, Replies

IN_MEMORY_BYTES = 4 << 30
"""Enough for the paper's five clients under full tuning."""


class Uploads:
    """Those beyond `IN_MEMORY_BYTES` are mapped from temporary files, so clients cost no memory."""

    def __init__(self) -> None:
        self._messages: dict[int, Message] = {}
        self._bytes = 0

    def add(self, client: int, message: Message) -> None:
        self._bytes += size(message)
        self._messages[client] = _mapped(message) if self._bytes > IN_MEMORY_BYTES else message

    def replies(self) -> Replies:
        return dict(sorted(self._messages.items()))


def _mapped(message: Message) -> Message:
    apart = {n: v.clone(memory_format=torch.contiguous_format) for n, v in message.items()}
    with tempfile.TemporaryDirectory() as folder:  # the mapping outlives the file's name
        path = Path(folder, "upload")
        safetensors.torch.save_file(apart, path)
        mapped = safetensors.torch.load_file(path)
    return MappingProxyType({name: mapped[name] for name in message})
