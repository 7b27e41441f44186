"""The `protocol` key: texts, test images and splits as ours, or as the authors' code has them."""

from typing import Literal

ProtocolName = Literal["standard", "authors"]
TEST_CROP = {"test_crop": "whole pixels"}
"""In the key of every job that crops test images, so that no other crop's result is reused."""
AUTHORS_TEMPLATE = "a bad photo of a {}."
UNDERSCORED = ("cifar100", "domainnet")
"""The datasets whose class names the Fed-Duet authors' code reads with underscores."""
