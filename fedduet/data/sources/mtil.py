"""The five fine-grained datasets of the paper's task-incremental experiment, in its order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedduet.data.source import PHOTO_SIDE, Contents, Entry, Size, Source
from fedduet.data.sources import caltech101, dtd, flowers102, food101, oxfordpets

MEMBERS = {
    "flowers102": flowers102,
    "oxfordpets": oxfordpets,
    "food101": food101,
    "caltech101": caltech101,
    "dtd": dtd,
}

SOURCE = Source(
    label="Five fine-grained datasets",
    size=Size(*(sum(module.SOURCE.size[i] for module in MEMBERS.values()) for i in range(4))),
    archives=tuple(archive for module in MEMBERS.values() for archive in module.SOURCE.archives),
    stream="task",
    parts={name: module.SOURCE.label for name, module in MEMBERS.items()},
    side=PHOTO_SIDE,
    unpacked={name: own for m in MEMBERS.values() for name, own in m.SOURCE.unpacked.items()},
)


@contextmanager
def read(*paths: Path) -> Iterator[Contents]:
    classes: list[str] = []
    train: list[Entry] = []
    test: list[Entry] = []
    remaining = iter(paths)
    with ExitStack() as stack:
        for part, module in enumerate(MEMBERS.values()):
            contents = stack.enter_context(
                module.read(*(next(remaining) for _ in module.SOURCE.archives))
            )
            for entries, added in ((train, contents.train), (test, contents.test)):
                entries += [e._replace(label=len(classes) + e.label, part=part) for e in added]
            classes += contents.classes
        yield Contents(classes, train, test)
