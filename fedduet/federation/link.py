"""The connection between the server and one client, where all traffic is counted."""

from collections.abc import Callable
from types import MappingProxyType

import torch
from torch import Tensor

from fedduet.federation.state import Message, State

Tap = Callable[[str, int, Message], None]
"""Sees (direction, client, payload) for everything that travels."""


def size(message: Message) -> int:
    return sum(value.nbytes for value in message.values())


class Link:
    """A download carries only the entries that differ from what the client last received."""

    def __init__(self, client: int, tap: Tap) -> None:
        self.client, self._tap = client, tap
        self._held: State = {}
        self._versions: dict[str, int] = {}

    def down(self, message: Message) -> Message:
        payload = {name: value for name, value in message.items() if not self._holds(name, value)}
        self._tap("down", self.client, payload)
        self.hold(message)
        return MappingProxyType(dict(message))

    def up(self, message: Message) -> Message:
        if live := [name for name, value in message.items() if value.requires_grad]:
            raise TypeError(f"{live[0]} is still being trained; upload keep(...) of it")
        self._tap("up", self.client, message)
        return MappingProxyType(dict(message))

    def hold(self, message: Message) -> None:
        self._held.update(message)
        self._versions.update({name: value._version for name, value in message.items()})

    def held(self) -> State:
        """What need not travel again."""
        return {name: value for name, value in self._held.items() if self._holds(name, value)}

    def _holds(self, name: str, value: Tensor) -> bool:
        held = self._held.get(name)
        if held is None or held._version != self._versions[name]:  # or overwritten in place
            return False
        return held is value or torch.equal(held, value)
