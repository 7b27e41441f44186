"""What a newcomer's method may get wrong is harmless, or stops the run with its cause."""

import random
import textwrap

import numpy as np
import pytest
import torch
from torch import nn

from fedduet import api
from fedduet.core.errors import UserError
from fedduet.core.source_code import ROOT
from fedduet.federation.settings import TrainSettings
from fedduet.federation.state import average, restore, snapshot
from fedduet.federation.training import fit
from fedduet.runs import vetting
from fedduet.runs.saved import SavedClient
from tests.project import call

ADAPTER = """
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fedduet.federation.method import Exchange, Method
from fedduet.federation.settings import About, TrainSettings
from fedduet.federation.state import average, keep, restore, snapshot, to_device, under, within
from fedduet.federation.training import fit

ABOUT = About("Mine", features=True, personal={personal})
SEEN = []


class Settings(TrainSettings):
    lr: float = 1e-2


class Adapter(Method[Settings]):
    def __init__(self, settings, setup):
        super().__init__(settings, setup)
        self.net, self.memory = nn.Linear(32, 32).to(self.device), {{}}

    def start(self):
        return snapshot(self.net)

    def load(self, message):
        restore(self.net, message)

    def features(self, batch):
        return batch.frozen("image")

    def train(self, client, message, shard, turn):
        self.load(message)
        text = self.template(turn.task.classes)

        def losses(batch):
            logits = self.backbone.logits(self.net(self.features(batch)), text)
            return dict(loss=F.cross_entropy(logits, batch.labels))

        fit(self.net.parameters(), losses, shard, turn, self.settings)
        return snapshot(self.net)

    def merge(self, server, replies, turn):
        server.update(average(list(replies.values())))

    def predictor(self, client, message, classes):
        self.load(message)
        text = self.template(classes)
        return lambda batch: self.compare(self.net(self.features(batch)), text)


class METHOD(Adapter):
{body}
"""
OWN_HEAD = """
def train(self, client, message, shard, turn):
    upload = super().train(client, message, shard, turn)
    client.update(under("head", upload), replay=keep(next(shard.batches(2)).pixels))
    return upload
"""
PERSONAL = {
    "state": OWN_HEAD
    + """
def predictor(self, client, message, classes):
    head = {name[5:]: v for name, v in to_device(client, self.device).items() if "head" in name}
    return super().predictor(client, head if "replay" in client else message, classes)
""",
    "state, in each batch": OWN_HEAD
    + """
def predictor(self, client, message, classes):
    make = super().predictor
    return lambda batch: make({}, within("head", client), classes)(batch)
""",
    "downloads": """
def deploy(self, server, turn):
    return {name: value.roll(turn.client, 0) for name, value in server.items()}
""",
}
SMOOTHED = """
def train(self, client, message, shard, turn):
    upload = super().train(client, message, shard, turn)
    before = self.memory.get(turn.client, upload)
    self.memory[turn.client] = upload
    return average([before, upload])
"""
IN_PLACE = """
def load(self, message):
    self.net.weight.data, self.net.bias.data = message["weight"], message["bias"]
"""
UNSEEDED = """
def features(self, batch):
    return batch.frozen("image") + np.random.default_rng().random()
"""
GLOBAL = """
def merge(self, server, replies, turn):
    SEEN.append(replies[0])
    server.update(average(SEEN))
"""
VALID = {
    "only_uploads": """
def send(self, server, turn):
    return {}

def start(self):
    self.first = snapshot(self.net)
    return {}

def train(self, client, message, shard, turn):
    client.update(super().train(client, client or self.first, shard, turn))
    return dict(count=shard.count)

def merge(self, server, replies, turn):
    pass

def predictor(self, client, message, classes):
    return super().predictor(client, client or self.first, classes)

def phases(self):
    return [Exchange("local work", self.train, self.send, self.merge)]
""",
    "renamed_zero_shot": None,
}


def written(folder, body, name="mine", personal=False):
    body = textwrap.indent(body.strip(), "    ")
    (path := folder / f"{name}.py").write_text(ADAPTER.format(body=body, personal=personal))
    return path


@pytest.fixture
def train(tiny_folder, tmp_path):
    def run(body, results="results", personal=False, **options):
        config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 2, "test_per_class": 1}
        config |= {"clients": 3, "own_methods": written(tmp_path, body, personal=personal)}
        return api.train("mine", tasks=2, config=config, results=tmp_path / results, **options)

    return run


def outcome(result):
    with np.load(result.path.with_name("arrays.npz")) as arrays:
        return result.record.counts, arrays["task/1/image_sum"].tolist()


@pytest.mark.parametrize("kind", PERSONAL)
def test_clients_with_their_own_models_are_found_out(train, kind):
    found, declared = train(PERSONAL[kind]), train(PERSONAL[kind], personal=True)
    assert found.record.data["personal"]
    assert outcome(found) == outcome(declared)


def test_state_that_no_predictor_reads_makes_no_model_personal(train):
    assert not train(OWN_HEAD).record.data["personal"]


def test_a_saved_model_holds_only_what_its_predictor_uses(train):
    result = train(PERSONAL["state"], save=True)
    saved = SavedClient.read(result.models[1])
    held = {name for name, value in (saved.state | saved.message).items() if value.numel()}
    assert held == {"head/weight", "head/bias"}
    assert api.load_model(result.models[1]).predict([ROOT / "tests/samples/v1/model/oak.png"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (SMOOTHED, "keeps something on `self`"),
        (GLOBAL, "in a global variable"),
        (IN_PLACE, "trains its download in place"),
        (UNSEEDED, "without a seed"),
    ],
    ids=["self", "global", "in place", "unseeded"],
)
def test_a_broken_rule_stops_the_run_before_it_starts(train, tmp_path, body, cause):
    with pytest.raises(UserError, match=f"mine breaks a rule.*({cause})"):
        train(body)
    assert not list(tmp_path.glob("results/runs/*/*/*/*.npz"))


def test_a_method_is_tried_once_after_each_edit(train, monkeypatch):
    tries = []
    monkeypatch.setattr(vetting, "broken_rule", lambda *given: tries.append(given))
    train("pass", seed=1)
    train("pass", seed=2)
    assert len(tries) == 1
    train("edited = True")
    assert len(tries) == 2


def test_every_global_generator_is_seeded_in_training_and_in_testing(train):
    body = """
def features(self, batch):
    return batch.frozen("image") + np.random.rand() + random.random() + torch.rand(32)
"""
    first = train(body, "one")
    np.random.seed(1), random.seed(1), torch.manual_seed(1)
    assert outcome(train(body, "two")) == outcome(first)
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_buffers_travel_with_the_weights():
    trained, fresh = nn.BatchNorm1d(2, momentum=1), nn.BatchNorm1d(2)
    trained.register_buffer("scratch", torch.ones(1), persistent=False)
    trained(torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
    restore(fresh, state := snapshot(trained))
    assert (fresh.running_mean.tolist(), int(fresh.num_batches_tracked)) == ([2, 4], 1)
    assert "scratch" not in state


def test_integers_are_rounded_and_booleans_are_voted_on():
    states = [
        {"steps": torch.tensor(steps), "mask": torch.tensor(mask)}
        for steps, mask in ((10, [True, False]), (21, [False, True]))
    ]
    expected = {"steps": torch.tensor(18), "mask": torch.tensor([False, True])}
    torch.testing.assert_close(average(states, [1, 3]), expected)


def test_fit_ignores_gradients_that_were_left_over(world):
    trial, weight = world.trial("zeroshot"), torch.zeros(1, requires_grad=True)
    weight.grad = torch.tensor([100.0])
    settings = TrainSettings(optimiser="sgd", lr=1, batch_size=100)
    shard = trial.shards(trial.tasks[0])[0]
    fit([weight], lambda batch: {"loss": weight.sum()}, shard, trial.turn(), settings)
    assert weight.item() == -1


@pytest.mark.process
@pytest.mark.parametrize("name", VALID)
def test_check_passes_an_unusual_method_that_is_valid(tmp_path, name):
    file = written(tmp_path, VALID[name] or "", name)
    if VALID[name] is None:
        file.write_text((ROOT / "fedduet/methods/zeroshot.py").read_text())
    call(tmp_path, "fedduet", "check", file, PYTHONPATH=str(ROOT))


@pytest.mark.process
def test_check_names_the_broken_rule_and_its_cause(tmp_path):
    file = written(tmp_path, SMOOTHED)
    output = call(tmp_path, "fedduet", "check", file, succeeds=False, PYTHONPATH=str(ROOT))
    assert "1 failed" in output
    assert "keeps something on `self`" in output
