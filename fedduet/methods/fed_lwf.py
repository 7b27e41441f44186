"""Fed-LwF: FedAvg with Learning without Forgetting (Li and Hoiem, TPAMI 2017). From task 2,
L = CE + 3·KD on the earlier classes, against the global model at the end of the previous task.

Departures: there are no heads to warm up, since classes are texts. Student and teacher each
encode the earlier class names with their own text tower.
"""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.func import functional_call

from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Turn
from fedduet.federation.settings import About, Between
from fedduet.federation.state import Message, State, to_device, under, within
from fedduet.federation.training import Losses
from fedduet.methods import fedavg
from fedduet.methods._losses import distillation

ABOUT = About(
    "Fed-LwF",
    open_vocabulary=True,
    search=fedavg.SEARCH | {"strength": Between(0.1, 30.0)},
)


class Settings(fedavg.Settings):
    strength: NonNegativeFloat = 3
    temperature: PositiveFloat = 2


class FedLwF(fedavg.FedAvg[Settings]):
    def opening(self) -> list[Exchange]:
        return [Exchange("teacher", self.freeze_teacher, self.send)]

    def freeze_teacher(
        self, client: State, message: Message, shard: Examples, turn: Turn
    ) -> Message:
        client.update(under("teacher", within("model", message)))
        return {}

    def penalty(
        self, client: State, message: Message, shard: Examples, turn: Turn
    ) -> fedavg.Penalty | None:
        if not (earlier := turn.task.earlier):
            return None
        weights = to_device(within("teacher", client), self.device)
        teacher = shard.memo(
            "teacher",
            lambda batch: functional_call(self.model, weights, (batch.pixels, earlier)),
        )

        def distil(batch: Batch, image: Tensor) -> Losses:
            student = self.model.classify(image, earlier).logits
            loss = distillation(student, teacher(batch), self.settings.temperature)
            return {"distillation": self.settings.strength * loss}

        return distil


METHOD = FedLwF
