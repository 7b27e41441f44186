"""The `protocol` key: texts, test images and splits as ours, or as the authors' code has them."""

from typing import Literal

ProtocolName = Literal["standard", "authors"]
AUTHORS_TEMPLATE = "a bad photo of a {}."
UNDERSCORED = ("cifar100", "domainnet")
"""The datasets whose class names the Fed-Duet authors' code reads with underscores."""
