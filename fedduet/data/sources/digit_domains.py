"""The demo's domain-incremental data: 20 of the digit pairs, in six styles."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fedduet.data.source import Contents, Entry, Size, Source
from fedduet.data.sources import digits
from fedduet.data.sources._styles import STYLES, restyled

SOURCE = Source(
    label="Restyled digit pairs",
    size=Size(20, 12_000, 6000, image_kb=0.3),
    archives=(),
    stream="domain",
    parts={style: style.capitalize() for style in STYLES},
)


@contextmanager
def read() -> Iterator[Contents]:
    numbers = digits.SOURCE.class_order[:20]

    def entries(split: Iterable[Entry]) -> list[Entry]:
        kept = [e._replace(label=numbers.index(e.label)) for e in split if e.label in numbers]
        return [restyled(entry, part) for part in range(len(STYLES)) for entry in kept]

    with digits.read() as plain:
        yield Contents(
            [plain.classes[n] for n in numbers], entries(plain.train), entries(plain.test)
        )
