"""The one task, round and client loop."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

import numpy as np

from fedduet.backbone.device import peak_memory, reset_peak_memory
from fedduet.core.errors import UserError
from fedduet.core.seeds import derive
from fedduet.data.stream import Classes, Task
from fedduet.federation.boundary import check_merge, check_message
from fedduet.federation.examples import Examples, Images
from fedduet.federation.link import Link, Tap, size
from fedduet.federation.method import Exchange, Method, Setup, Turn
from fedduet.federation.predictors import ClientPredictor
from fedduet.federation.seeding import seeded
from fedduet.federation.settings import MethodSettings
from fedduet.federation.state import Message, State
from fedduet.federation.uploads import Uploads


@dataclass
class Underway:
    """What the present exchange has gathered from the clients that have worked so far."""

    uploads: Uploads = field(default_factory=Uploads)
    notes: dict[int, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    traffic: Counter[str] = field(default_factory=Counter)
    added_memory: list[int] = field(default_factory=list)


class Federation:
    """A server and its clients, simulated in turn on one backbone.

    `server` and `clients` are all the state there is. `log` has one entry per exchange.
    """

    def __init__(
        self,
        kind: type[Method[Any]],
        settings: MethodSettings,
        setup: Setup,
        seed: int,
        tap: Tap | None = None,
    ) -> None:
        self.settings, self.seed, self.device = settings, seed, setup.backbone.device
        self.schedule = settings.loop_schedule()
        with seeded(self.device, seed, "start"):
            self.method = kind(settings, setup)
            self.server: State = self.method.start()
        self.clients: list[State] = [{} for _ in range(setup.clients)]
        self.order: Sequence[int] = range(setup.clients)
        """The clients that have joined. No result depends on the order in which they work."""
        self.log: list[dict[str, Any]] = []
        self.peak_memory = self.added_memory = 0
        """In all, and what a typical client's work adds to the weights and data that are there."""
        self._links = [Link(client, self._count) for client in self.order]
        self.deployed: dict[int, Message] = {}
        self._tap = tap
        self._underway = Underway()
        self._restored: Counter[tuple[int, int]] = Counter()
        """By task and round, how many exchanges had finished when the restored state was saved."""

    def learn(
        self,
        task: Task,
        shards: Sequence[Examples],
        after_round: Callable[[int], None] | None = None,
        rounds_done: int = 0,
        stop_after: int | None = None,
        after_client: Callable[[float], None] | None = None,
    ) -> None:
        """Run one task, or the rest of it, and leave every client ready to predict.

        With `stop_after`, the task closes after so many rounds, as if the others had no clients.
        The federation can be saved whenever `after_round` or `after_client` is called. The latter
        is given the share of the present round's turns that are done, which is 0 outside a round.
        """
        method = self.method
        present = [client for client in self.order if len(shards[client])]

        def run(exchanges: list[Exchange], round_: int, clients: list[int]) -> None:
            finished = self._restored.pop((task.index, round_), 0)
            for number, exchange in enumerate(exchanges[finished:], start=finished):
                for worked in self._exchange(exchange, task, round_, clients, shards):
                    share = (number + worked / len(clients)) / len(exchanges)
                    if after_client:
                        after_client(share if 0 <= round_ < method.rounds else 0)

        if not rounds_done:
            run(method.opening(), -1, present)

        phases = method.phases()
        if len({phase.name for phase in phases}) < len(phases):  # they would share their seeds
            raise UserError(f"{type(method).__name__}: two of its phases have one name.")
        for round_ in range(rounds_done, min(stop_after or method.rounds, method.rounds)):
            run(phases, round_, self._sample(present, task, round_))
            if after_round:
                after_round(round_)

        run(method.closing(), method.rounds, present)

        deploy = Exchange("deploy", self._receive, method.deploy)
        for _ in self._exchange(deploy, task, method.rounds, self.order, shards):
            pass  # these downloads are in no checkpoint, so the run cannot be saved between them

    def predictor(self, client: int, classes: Classes) -> ClientPredictor:
        """The client's classifier after a task, valid until the next one is made."""
        state, download = self.clients[client], self.deployed.__getitem__
        return ClientPredictor(self.method, self.seed, client, state, download, classes, self.order)

    def preview(self, task: Task, client: int, classes: Classes) -> ClientPredictor:
        """The classifier that the client would get now. It is no traffic, and changes no state."""

        def download(receiver: int) -> Message:
            with seeded(self.device, self.seed, "preview", receiver) as rng:
                turn = Turn(task, self.method.rounds, receiver, rng)
                return self.method.deploy(dict(self.server), turn)

        state = self.clients[client]
        return ClientPredictor(self.method, self.seed, client, state, download, classes, self.order)

    def states(self) -> dict[str, State]:
        """All the tensors that later work depends on. That work leaves these copies as they are."""
        states = {"server": dict(self.server)}
        for client, link in enumerate(self._links):
            states[f"client/{client}"] = dict(self.clients[client])
            states[f"held/{client}"] = link.held()
        for client, upload in self._underway.uploads.replies().items():
            states[f"upload/{client}"] = dict(upload)
        return states

    def facts(self) -> dict[str, Any]:
        """What must be saved beside `states`, as plain data."""
        underway = self._underway
        return {
            "exchanges": list(self.log),
            "added_memory": self.added_memory,
            "peak_memory": self.peak_memory,
            "underway": {
                "notes": {str(client): dict(noted) for client, noted in underway.notes.items()},
                "traffic": dict(underway.traffic),
                "added_memory": list(underway.added_memory),
            },
        }

    def restore(self, states: Mapping[str, State], facts: Mapping[str, Any]) -> None:
        self.server = states["server"]
        for client, link in enumerate(self._links):
            self.clients[client] = states[f"client/{client}"]
            link.hold(states[f"held/{client}"])
            if f"upload/{client}" in states:
                self._underway.uploads.add(client, states[f"upload/{client}"])
        self.log, self.peak_memory = facts["exchanges"], facts["peak_memory"]
        self._restored = Counter((entry["task"], entry["round"]) for entry in self.log)
        self.added_memory = facts.get("added_memory", 0)  # from version 2 of the checkpoint
        if "underway" in facts:  # from version 3
            saved = facts["underway"]
            self._underway.notes |= {int(client): noted for client, noted in saved["notes"].items()}
            self._underway.traffic.update(saved["traffic"])
            self._underway.added_memory += saved["added_memory"]

    def shards(self, task: Task, images: Images, owners: np.ndarray) -> list[Examples]:
        """Each client's training images for `task`."""
        rows = images.store.task_rows(task, test=False)
        position = np.zeros(len(images.store.classes), dtype=np.int64)
        position[list(task.classes)] = range(len(task.classes))
        augment = self.schedule.random_crop
        parts = (rows[owners[rows] == client] for client in range(len(self.clients)))
        return [
            Examples(images, part, position[images.store.labels[part]], augment) for part in parts
        ]

    def _exchange(
        self,
        exchange: Exchange,
        task: Task,
        round_: int,
        clients: Sequence[int],
        shards: Sequence[Examples],
    ) -> Iterator[int]:
        """Run one exchange. After each client's work, yield how many clients have worked."""
        underway = self._underway
        uploads, notes, added = underway.uploads, underway.notes, underway.added_memory

        @contextmanager
        def turn(hook: str, client: int) -> Iterator[Turn]:
            purpose = (self.seed, task.index, round_, exchange.name, hook, client)
            with seeded(self.device, *purpose) as rng:
                yield Turn(task, round_, client, rng, notes[client])

        worked = set(uploads.replies())  # before the run was stopped
        for number, client in enumerate(clients, start=1):
            if client in worked:
                continue
            with turn("send", client) as now:
                sent = exchange.send(self.server, now)
                check_message(self.method, sent, "a download")
                message = self._links[client].down(sent)
            held = reset_peak_memory(self.device) - shards[client].held_bytes()
            with turn("work", client) as now:
                reply = exchange.work(self.clients[client], message, shards[client], now)
            peak = peak_memory(self.device)
            self.peak_memory = max(self.peak_memory, peak)
            added.append(peak - held - shards[client].held_bytes())
            check_message(self.method, reply, "an upload")
            uploads.add(client, self._links[client].up(reply))
            yield number
        if replies := uploads.replies():
            before = dict(self.server)
            with turn("merge", -1) as now:
                exchange.merge(self.server, replies, now)
            check_merge(self.method, before, self.server, replies)
            # The first client also pays for what the libraries set up once.
            self.added_memory = max(self.added_memory, median_low(added))

        self.log.append(
            {
                "task": task.index,
                "round": round_,
                "exchange": exchange.name,
                "clients": sorted(clients),
                "bytes_down": underway.traffic["down"],
                "bytes_up": underway.traffic["up"],
                "notes": {str(client): noted for client, noted in sorted(notes.items()) if noted},
            }
        )
        self._underway = Underway()

    def _sample(self, present: list[int], task: Task, round_: int) -> list[int]:
        count = max(1, round(self.schedule.participation * len(present)))
        rng = derive(self.seed, task.index, round_, "participants")
        chosen = rng.permutation(sorted(present))[:count]
        return [client for client in present if client in chosen]

    def _receive(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        self.deployed[turn.client] = message
        return {}

    def _count(self, direction: str, client: int, payload: Message) -> None:
        self._underway.traffic[direction] += size(payload)
        if self._tap:
            self._tap(direction, client, payload)
