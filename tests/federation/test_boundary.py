"""A method's mistakes stop its run, and a changed module is called, not bypassed."""

import copy

import open_clip
import pytest
import torch
from torch import nn

from fedduet.backbone.clip import Backbone
from fedduet.check.world import ARCHITECTURE, tiny_model
from fedduet.core.errors import UserError
from fedduet.federation.method import Method
from fedduet.federation.state import average, restore
from fedduet.methods.fedclip import FedCLIP
from fedduet.methods.zeroshot import ZeroShot


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p._replace(logits=p.logits[:, :2]), r"logits has the shape \(18, 2\)"),
        (lambda p: p._replace(logits=p.logits.repeat(1, 3)), r"3 classes needs \(18, 3\)"),
        (lambda p: p._replace(text=p.text[:1]), "text has the shape"),
        (lambda p: p.logits, "returns Tensor, not a Prediction"),
    ],
)
def test_a_wrong_prediction_is_not_scored(world, change, message):
    class Wrong(ZeroShot):
        def predictor(self, *arguments):
            predict = super().predictor(*arguments)
            return lambda batch: change(predict(batch))

    with pytest.raises(UserError, match=message):
        world.trial("zeroshot", kind=Wrong).learn().score()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w | {"0.weight": w["0.weight"][:1]}, r"from shape \(32, 32\) into \(1, 32\)"),
        (lambda w: w | {"0.weight": w["0.weight"].mean(0)}, r"into \(32,\)"),
        (lambda w: w | {"count": 3}, "'count' in an upload is int"),
        (lambda w: None, "an upload is NoneType"),
    ],
)
def test_a_wrong_upload_is_not_merged(world, change, message):
    class Wrong(FedCLIP):
        def train(self, *arguments):
            return change(super().train(*arguments))

    with pytest.raises(UserError, match=message):
        world.trial("fedclip", kind=Wrong).learn()


def test_states_are_never_broadcast():
    with pytest.raises(UserError, match=r"'w' has the shape \(1,\), not \(2,\)"):
        average([{"w": torch.ones(2)}, {"w": torch.ones(1)}])
    with pytest.raises(UserError, match="'weight' has the shape"):
        restore(nn.Linear(2, 2, bias=False), {"weight": torch.ones(2)})


class Shifted(nn.Module):
    """Like a LoRA wrapper, it shows its base's attributes."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, getattr(base, "weight", None), None

    def forward(self, *arguments, **options):
        return shifted(self, arguments, self.base(*arguments, **options))


def shifted(module, arguments, out):
    return out + out.roll(1, -1)


@pytest.mark.parametrize("tower", ["visual.transformer", "transformer"])
@pytest.mark.parametrize("place", ["", ".attn", ".mlp", ".mlp.c_fc", ".mlp.gelu", ".mlp.c_proj"])
@pytest.mark.parametrize("how", ["hook", "wrapper"])
def test_a_changed_module_acts_as_it_does_in_open_clip(tower, place, how):
    torch.manual_seed(0)
    model = open_clip.CLIP(**ARCHITECTURE, quick_gelu=True)
    model.visual.preprocess_cfg = tiny_model().visual.preprocess_cfg
    backbone, pixels = Backbone(model, torch.device("cpu")), torch.rand(2, 3, 16, 16)

    def features():
        text = backbone.text(backbone.words("a"), backbone.names(["cat", "oak tree"]))
        return torch.cat([backbone.image(pixels), text])

    plain, hooked = features(), copy.deepcopy(model)
    name = f"{tower}.resblocks.{len(model.get_submodule(tower).resblocks) - 1}{place}"
    for changed in (hooked, model) if how == "hook" else (hooked,):
        changed.get_submodule(name).register_forward_hook(shifted)
    if how == "wrapper":
        model.set_submodule(name, Shifted(model.get_submodule(name)))
    texts = open_clip.tokenize(["a cat.", "a oak tree."])
    expected = torch.cat([hooked.encode_image(pixels), hooked.encode_text(texts)])
    torch.testing.assert_close(features(), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(expected, plain, atol=1e-3)


def test_a_hook_that_would_be_bypassed_is_refused(world):
    (backbone := world.backbone()).model.visual.register_forward_hook(shifted)
    with pytest.raises(UserError, match="would never be called"):
        backbone.image(torch.rand(1, 3, 16, 16))


@pytest.mark.memory
def test_memory_counts_a_clients_work_and_not_the_features_held_for_it(world):
    megabytes = 64 * 2**20

    class Working(Method):
        rounds, work = 1, 0

        def train(self, client, message, shard, turn):
            shard._frozen["large"] = torch.ones(megabytes // 4)
            torch.ones(self.work // 4)
            return {}

        def merge(self, *_):
            pass

    for Working.work in (0, megabytes):
        added = world.trial("zeroshot", kind=Working).learn().federation.added_memory
        assert added == pytest.approx(Working.work, abs=megabytes / 8)
