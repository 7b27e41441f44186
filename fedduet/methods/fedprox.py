"""FedProx (Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020):
FedAvg with L = CE + (μ/2)‖θ − θ^r‖², where θ^r is this round's download.

Departures: FedAvg's; every client does the same number of epochs; μ is not tuned per dataset.
"""

from pydantic import NonNegativeFloat

from fedduet.federation.examples import Examples
from fedduet.federation.method import Turn
from fedduet.federation.settings import About, Between
from fedduet.federation.state import Message, State, to_device, within
from fedduet.methods import fedavg
from fedduet.methods._losses import half_squared_distance

ABOUT = About(
    "FedProx",
    open_vocabulary=True,
    search=fedavg.SEARCH | {"mu": Between(1e-3, 10.0)},
)


class Settings(fedavg.Settings):
    mu: NonNegativeFloat = 0.01


class FedProx(fedavg.FedAvg[Settings]):
    def penalty(
        self, client: State, message: Message, shard: Examples, turn: Turn
    ) -> fedavg.Penalty:
        download = to_device(within("model", message), self.device)
        return lambda batch, image: {
            "proximal": self.settings.mu * half_squared_distance(self.model, download)
        }


METHOD = FedProx
