"""A client's work (Algorithm 2), apart from what it sends and receives."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Method, Prediction, Predictor, Setup, Turn
from fedduet.federation.state import Message, State, keep, snapshot
from fedduet.federation.training import Losses, fit
from fedduet.methods.fedduet.losses import cross_modal, load_balance, stability
from fedduet.methods.fedduet.model import DuetModel, Encoded
from fedduet.methods.fedduet.settings import ClientSettings

S = TypeVar("S", bound=ClientSettings)


class DuetClient(Method[S]):
    """A client keeps `model/…`, its routing `policy` in this task, and the `history` of those."""

    model_class = DuetModel

    def __init__(self, settings: S, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.model = self.model_class(self.backbone, settings).to(self.device)
        self.initial = snapshot(self.model)

    def load(self, client: State, message: Message) -> Tensor | None:
        """Put the client's weights in the working model, and return its prompts [J, n, W]."""
        raise NotImplementedError

    def learn(self, client: State, prompts: Tensor | None, shard: Examples, turn: Turn) -> float:
        """One round of the stage that is due, on the loaded model. Returns L_final."""
        model, (parametric, _) = self.model.eval(), self.settings.stage(turn.round)
        objective, policies = self.objective(client, prompts, turn)
        groups = self.unfreeze(turn)
        if parametric:
            model.towers.train()
        else:
            # Frozen adapters have no dropout or noise, so an image's feature is fixed.
            features = shard.memo("adapted", lambda batch: model.image(batch.pixels).features)

        def losses(batch: Batch) -> Losses:
            image = model.image(batch.pixels) if parametric else Encoded(features(batch), [])
            return objective(batch, image)

        loss = fit(groups, losses, shard, turn, self.settings)
        model.eval()
        self.note_policy(client, policies)
        return loss

    def objective(
        self, client: State, prompts: Tensor | None, turn: Turn
    ) -> tuple[Callable[[Batch, Encoded], Losses], list[Tensor]]:
        """The stage's loss terms, and a list in which they leave each batch's routing."""
        model, names = self.model, self.names(turn.task.classes)
        parametric, _ = self.settings.stage(turn.round)
        dispatched = model.dispatched(names, prompts)
        history = client["history"].to(self.device) if "history" in client else None
        policies: list[Tensor] = []

        def losses(batch: Batch, image: Encoded) -> Losses:
            text = model.text(names)
            logits = model.logits(image.features, text.features, dispatched)
            terms = {"cross_entropy": F.cross_entropy(logits, batch.labels)}
            if parametric:
                routing, policy = self.routing_losses(image, text, batch.labels, history)
                policies.append(policy.detach() * len(batch))
                terms |= routing
            return terms

        return losses, policies

    def unfreeze(self, turn: Turn) -> list[dict[str, Any]]:
        """The optimiser's groups for the stage that is due."""
        model, settings = self.model.requires_grad_(False), self.settings
        parametric, semantic = settings.stage(turn.round)
        groups: list[dict[str, Any]] = []
        if parametric:
            groups.append({"params": model.towers.requires_grad_(True).parameters()})
        if semantic and model.semantic:
            rate = settings.semantic_lr or settings.lr
            groups.append({"params": model.semantic.requires_grad_(True).parameters(), "lr": rate})
        return groups

    def note_policy(self, client: State, policies: list[Tensor]) -> None:
        if policies:
            client["policy"] = keep(F.normalize(torch.stack(policies).sum(dim=0), p=1, dim=-1))

    def routing_losses(
        self, image: Encoded, text: Encoded, labels: Tensor, history: Tensor | None
    ) -> tuple[Losses, Tensor]:
        """Eq. 3's weighted auxiliary terms, and the batch-mean routing [layers, experts]."""
        settings, seen, read = self.settings, image.routing(), text.routing()
        policy = torch.cat([seen.distribution.mean(dim=1), read.distribution.mean(dim=1)])
        balance = torch.cat([load_balance(seen), load_balance(read)]).mean()
        agreement = cross_modal(seen.distribution, read.distribution, labels, settings.temperature)
        terms = {
            "load_balance": settings.balance_weight * balance,
            "cross_modal": settings.cross_modal_weight * agreement,
        }
        if history is not None:
            terms["stability"] = settings.stability_weight * stability(policy, history)
        return terms, policy

    def closing(self) -> list[Exchange]:
        return [Exchange("history", self.remember)]

    def remember(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        """Fold the finished task's policy into Eq. 5's moving average."""
        if "policy" in client:
            policy = client.pop("policy")
            client["history"] = policy.lerp(
                client.get("history", policy), self.settings.history_decay
            )
        return {}

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        prompts = self.load(client, message)
        model, names = self.model.eval(), self.names(classes)
        text = model.text(names).features
        fused = self.settings.test_logits == "fused"
        dispatched = model.dispatched(names, prompts if fused else None)

        def predict(batch: Batch) -> Prediction:
            image = model.image(batch.pixels)
            chosen = image.routing().chosen.transpose(0, 1) if image.routings else None
            logits = model.logits(image.features, text, dispatched)
            return Prediction(logits, image.features, text, chosen)

        return predict
