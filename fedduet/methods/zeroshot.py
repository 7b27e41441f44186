"""Zero-shot CLIP (Radford et al., "Learning Transferable Visual Models From Natural Language
Supervision", ICML 2021): no training and no traffic. A method below this row has done harm.

Departure: one template, "a photo of a NAME.", unless the `template` key gives others.
"""

from fedduet.data.stream import Classes
from fedduet.federation.method import Method, Predictor
from fedduet.federation.settings import About, MethodSettings
from fedduet.federation.state import Message, State

ABOUT = About("Zero-shot CLIP", features=True, reference=True, open_vocabulary=True)


class Settings(MethodSettings):
    pass


class ZeroShot(Method[Settings]):
    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        text = self.template(classes)
        return lambda batch: self.compare(batch.frozen("image"), text)


METHOD = ZeroShot
