"""Fed-Duet ("Fed-Duet: Dual Expert-Orchestrated Framework for Continual Federated Vision-Language
Learning"): routed adapters in both towers, and prompts that a server gate dispatches.

It follows the paper, and the authors' code where the paper is silent. docs/fedduet.md lists the
choices that neither settles. The `released` variant is the method as that code runs it.
"""

from fedduet.federation.settings import About
from fedduet.methods.fedduet.method import FedDuet
from fedduet.methods.fedduet.settings import RELEASED, Settings

__all__ = ["ABOUT", "METHOD", "Settings"]

ABOUT = About(
    "Fed-Duet", personal=True, inspected=True, variants={"released": RELEASED}, template=False
)
METHOD = FedDuet
