import copy

import pytest
import torch

from fedduet.backbone.blocks import NORMS, PROJECTIONS
from fedduet.backbone.clip import Backbone
from fedduet.backbone.tuning import Tuning
from fedduet.check.world import changed, tiny_model
from fedduet.core.errors import UserError


@pytest.mark.parametrize("tower", ["image", "text"])
@torch.no_grad()
def test_a_tuning_equals_open_clip_with_merged_weights_and_leaves_the_backbone(tower):
    backbone = Backbone(tiny_model(), torch.device("cpu"))
    merged, pixels = copy.deepcopy(backbone.model), torch.rand(2, 3, 16, 16)
    tuning = Tuning(backbone, tower, PROJECTIONS, 2, 4, norms=True, biases=True)
    for parameter in tuning.parameters():
        parameter.normal_(std=0.1)
    blocks = (merged.visual if tower == "image" else merged).transformer.resblocks
    for block, terms in zip(blocks, tuning.children(), strict=True):
        attention, rest = block.attn, (block.attn.out_proj, block.mlp.c_fc, block.mlp.c_proj)
        weights = [*attention.in_proj_weight.chunk(3), *(layer.weight for layer in rest)]
        biases = [*attention.in_proj_bias.chunk(3), *(layer.bias for layer in rest)]
        for name, weight, bias in zip(PROJECTIONS, weights, biases, strict=True):
            weight += 2 * terms[name].B @ terms[name].A
            bias += terms[name].bias
        for name, attribute in NORMS.items():
            getattr(block, attribute).weight += terms[name].gain
            getattr(block, attribute).bias += terms[name].bias
    if tower == "image":
        found, expected = backbone.image(pixels, tuning.attached), merged.encode_image(pixels)
    else:
        texts = backbone.words("a"), backbone.names(["cat", "oak tree"])
        found = backbone.text(*texts, tuning.attached)
        expected = Backbone(merged, backbone.device).text(*texts)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not changed(backbone.model.state_dict(), tiny_model().state_dict())


def test_an_unknown_projection_is_refused():
    with pytest.raises(UserError, match="Did you mean 'query'"):
        Tuning(Backbone(tiny_model(), torch.device("cpu")), "image", ["querry"])
