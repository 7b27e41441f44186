"""The server's knowledge orchestrator (§3.1): the prompt pool, and the gate that dispatches it."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fedduet.federation.method import Setup
from fedduet.federation.state import Replies, State, restore, snapshot, under, within
from fedduet.federation.summaries import summarise
from fedduet.methods.fedduet.losses import gate_loss
from fedduet.methods.fedduet.settings import ClientSettings, Settings

__all__ = ["Orchestrator", "make_pool", "summarise"]


def make_pool(settings: ClientSettings, setup: Setup) -> Tensor:
    """K prompts "a photo of ⟨c_k⟩" [K, 4, W], or random ones of that shape. Never trained."""
    words = setup.backbone.words("a photo of").cpu()
    shape = (settings.pool_size, len(words) + 1, words.shape[1])
    if settings.pool_start == "normal":
        return 0.02 * torch.randn(shape)
    if settings.pool_start == "uniform":  # with the same variance
        return 0.02 * 3**0.5 * (2 * torch.rand(shape) - 1)
    if setup.anchors is None or len(setup.anchors) != settings.pool_size:
        raise TypeError(f"a K-means pool needs {settings.pool_size} anchors in its Setup")
    return torch.cat([words.expand(settings.pool_size, -1, -1), setup.anchors[:, None]], dim=1)


class Orchestrator:
    """In the server's state: `pool`, `gate/…`, `adam/…`, `summary/CLIENT` and `chosen/CLIENT`."""

    dropout_in_dispatch = False

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self.settings, self.setup = settings, setup
        self.gate = self._new_gate()

    def renew(self, server: State) -> None:
        for name in [name for name in server if name.startswith(("summary/", "chosen/"))]:
            del server[name]
        server["pool"] = make_pool(self.settings, self.setup)
        gate = snapshot(self._new_gate())
        server.update(under("gate", gate), **{"adam/step": torch.tensor(0.0)})
        for moment in ("adam/mean", "adam/square"):
            server.update(under(moment, {name: torch.zeros_like(v) for name, v in gate.items()}))

    @torch.no_grad()
    def choose(self, server: State, client: int) -> None:
        """The gate's top prompts for the client's last summary, or random ones without one."""
        scores = torch.rand(self.settings.pool_size)
        if self.settings.dispatch == "gate" and f"summary/{client}" in server:
            restore(self.gate, within("gate", server))
            scores = self.gate.train(self.dropout_in_dispatch)(server[f"summary/{client}"])
        server[f"chosen/{client}"] = scores.topk(self.settings.dispatched).indices.sort().values

    def learn(self, server: State, replies: Replies) -> float:
        """Keep the summaries, and take one Adam step on Eq. 1. Returns that loss."""
        server.update({f"summary/{client}": reply["summary"] for client, reply in replies.items()})
        restore(self.gate, within("gate", server))
        loss = self.loss(
            self.gate.train()(torch.stack([reply["summary"] for reply in replies.values()])),
            torch.stack([server[f"chosen/{client}"] for client in replies]),
            torch.stack([reply["loss"] for reply in replies.values()]),
        )
        gradients = list(torch.autograd.grad(loss, list(self.gate.parameters())))

        # Adam's moments outlast the round, so they live in the state, not in an optimiser.
        parts = ("gate", "adam/mean", "adam/square")
        new = {part: {n: v.clone() for n, v in within(part, server).items()} for part in parts}
        weights, means, squares = (list(new[part].values()) for part in parts)
        steps = [server["adam/step"].clone() for _ in weights]
        adam(
            weights, gradients, means, squares, [], steps,
            amsgrad=False, beta1=0.9, beta2=0.999, lr=self.settings.gate_lr,
            weight_decay=0, eps=1e-8, maximize=False,
        )  # fmt: skip
        for part in parts:
            server.update(under(part, new[part]))
        server["adam/step"] = steps[0]
        return loss.item()

    def loss(self, logits: Tensor, dispatched: Tensor, client_losses: Tensor) -> Tensor:
        return gate_loss(logits, dispatched, client_losses)

    def _new_gate(self) -> nn.Module:
        width = self.setup.backbone.embed_dim
        hidden = (nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.2))
        return nn.Sequential(*hidden, nn.Linear(width, self.settings.pool_size))
