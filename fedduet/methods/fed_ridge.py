"""Federated ridge regression (Hoerl and Kennard, 1970) from unit frozen features to one-hot labels.

Clients send Σxxᵀ and each class's Σx once per task. Sums do not depend on who held an image or
when it came, so the result is the pooled solution under any partition, and nothing is forgotten.
It reads no class names. The sums are not private: a class with one image gives its feature away.
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Method, Prediction, Predictor, Setup, Turn
from fedduet.federation.settings import About, Between, MethodSettings
from fedduet.federation.state import Message, Replies, State, keep

ABOUT = About(
    "Federated ridge",
    features=True,
    reference=True,
    template=False,
    search={"penalty": Between(1e-3, 100.0)},
)
BATCH = 4096


class Settings(MethodSettings):
    penalty: PositiveFloat | None = None
    """None: chosen after each task by generalised cross-validation on the training sums."""
    random_features: PositiveInt | None = None
    """Regress on so many fixed random ReLU features in place of the backbone's."""


def cross_validate(gram: Tensor, sums: Tensor, count: int) -> float:
    """The penalty from 1e-4 to 1e3 with the least RSS / (n − degrees of freedom)²."""
    values, vectors = torch.linalg.eigh(gram)
    energy = (sums @ vectors).square().sum(dim=0)
    penalties = torch.logspace(-4, 3, 29, dtype=gram.dtype)[:, None]
    residual = count - (energy * (values + 2 * penalties) / (values + penalties) ** 2).sum(dim=1)
    freedom = (values / (values + penalties)).sum(dim=1)
    return float(penalties[(residual / (count - freedom) ** 2).argmin()])


class FedRidge(Method[Settings]):
    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.width = settings.random_features or self.backbone.embed_dim
        self.projection = None
        if settings.random_features:  # it follows from the seed, so it need not travel
            self.projection = torch.randn(self.backbone.embed_dim, self.width).to(self.device)

    @property
    def rounds(self) -> int:
        return 1

    def features(self, batch: Batch) -> Tensor:
        x = batch.frozen("image")
        return F.normalize(x if self.projection is None else (x @ self.projection).relu(), dim=-1)

    def start(self) -> State:
        gram = torch.zeros(self.width, self.width, dtype=torch.float64)
        sums = gram.new_zeros(len(self.setup.classes), self.width)
        return {"gram": gram, "sums": sums, "count": torch.tensor(0)}

    def send(self, server: State, turn: Turn) -> Message:
        return {}

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        gram = torch.zeros(self.width, self.width, dtype=torch.float64, device=self.device)
        sums = gram.new_zeros(len(turn.task.classes), self.width)
        for batch in shard.batches(BATCH):
            x = self.features(batch).double()
            gram += x.T @ x
            sums.index_add_(0, batch.labels, x)
        return {"gram": keep(gram), "sums": keep(sums), "count": shard.count}

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        for reply in replies.values():
            server["gram"] = server["gram"] + reply["gram"]
            server["count"] = server["count"] + reply["count"]
            classes = torch.tensor(turn.task.classes)
            server["sums"] = server["sums"].index_add(0, classes, reply["sums"])
        gram, sums = server["gram"], server["sums"][list(turn.task.seen)]
        penalty = self.settings.penalty or cross_validate(gram, sums, int(server["count"]))
        turn.notes["penalty"] = penalty
        ridge = gram + penalty * torch.eye(self.width, dtype=gram.dtype)
        server["weights"] = torch.linalg.solve(ridge, sums.T).T.float()

    def deploy(self, server: State, turn: Turn) -> Message:
        return {"weights": server["weights"], "classes": torch.tensor(turn.task.seen)}

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        rows = message["classes"].tolist()
        weights = message["weights"][[rows.index(label) for label in classes]].to(self.device)

        def predict(batch: Batch) -> Prediction:
            x = self.features(batch)
            return Prediction(x @ weights.T, x, weights)

        return predict


METHOD = FedRidge
