"""The demo's task-incremental data: five sets of 20 digit pairs, each in a style of its own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fedduet.data.source import Contents, Entry, Size, Source
from fedduet.data.sources import digits
from fedduet.data.sources._styles import STYLES, restyled

SOURCE = Source(
    label="Five sets of digit pairs",
    size=Size(100, 10_000, 5000, image_kb=0.3),
    archives=(),
    stream="task",
    parts={style: style.capitalize() for style in list(STYLES)[:5]},
)


@contextmanager
def read() -> Iterator[Contents]:
    def entries(split: Iterable[Entry]) -> list[Entry]:
        return [restyled(e, digits.SOURCE.class_order.index(e.label) // 20) for e in split]

    with digits.read() as plain:
        yield Contents(plain.classes, entries(plain.train), entries(plain.test))
