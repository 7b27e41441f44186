"""From the user's text to a name that is safe in a path, a rule and a command."""

import re
import unicodedata
import zlib


def slug(text: str) -> str:
    """Vögel 2024 -> vogel_2024."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = "_".join(re.findall("[a-z0-9]+", plain.lower()))
    return name if name[:1].isalpha() else f"own_{name or zlib.crc32(ascii(text).encode())}"
