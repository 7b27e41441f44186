"""Fed-Duet ("Fed-Duet: Dual Expert-Orchestrated Framework for Continual Federated Vision-Language
Learning"): routed adapters in both towers, and prompts that a server gate dispatches.

It follows the paper, and the authors' code where the paper is silent. docs/fedduet.md lists the
choices that neither settles. The `released` variant is the method as that code runs it.
"""

from typing import Any

from fedduet.federation.method import Setup
from fedduet.federation.settings import About
from fedduet.methods.fedduet.method import FedDuet as AsWritten
from fedduet.methods.fedduet.released import Released
from fedduet.methods.fedduet.settings import RELEASED, SEARCH, Settings

__all__ = ["ABOUT", "METHOD", "FedDuet", "Settings"]

ABOUT = About(
    "Fed-Duet",
    personal=True,
    inspected=True,
    variants={"released": RELEASED},
    variant_labels={"released": "released code"},
    template=False,
    open_vocabulary=True,
    search=SEARCH,
)


class FedDuet(AsWritten):
    """Either reading, as the settings say. A subclass's changes apply to both."""

    def __new__(cls, settings: Settings, setup: Setup) -> Any:
        if not settings.as_released:
            return super().__new__(cls)

        class AsReleased(cls, Released):  # type: ignore[valid-type, misc]
            """The released code's steps replace the paper's, and a subclass's replace both."""

        return super().__new__(AsReleased)


METHOD = FedDuet
