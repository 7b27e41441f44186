import pytest
import torch
import torch.nn.functional as F

from fedduet.check.world import changed
from fedduet.core.errors import UserError
from fedduet.federation.state import within
from fedduet.methods._components import affinity, new_components, weighted_prompts
from fedduet.methods.fed_cprompt import Settings, contrastive
from tests.trial import distance


def test_components_are_orthonormal_while_there_is_room():
    first = new_components(2, 3, 4, 5)
    second = new_components(2, 3, 4, 5, [first])
    keys = torch.cat([first["key"], second["key"]], dim=1)[1]
    prompts = torch.cat([first["prompt"], second["prompt"]], dim=1)[1].flatten(1)
    torch.testing.assert_close(prompts @ prompts.T, torch.eye(6))
    torch.testing.assert_close(keys[:5] @ keys[:5].T, torch.eye(5))
    assert keys[5].norm() == pytest.approx(1)


def test_different_images_get_different_prompts(world):
    parts, query = (
        new_components(2, 3, 4, 48),
        torch.from_numpy(world.features["class_token"][::50]),
    )
    weights = affinity(query, parts["key"], parts["mask"])
    masked = query[None, :, None] * parts["mask"][:, None]
    torch.testing.assert_close(weights, F.cosine_similarity(masked, parts["key"][:, None], dim=-1))
    prompts = weighted_prompts(weights, parts["prompt"])
    assert not torch.allclose(prompts[:, 0], prompts[:, 1], atol=1e-3)


def test_a_task_trains_and_uploads_its_own_components_alone(world):
    trial = world.trial("fed_cprompt").learn()
    before = dict(trial.server)
    own = {"1/prompt", "1/key", "1/mask"}
    assert changed(before, trial.learn().server) == own | {"head/weight", "head/bias"}
    moved = (before["head/weight"] != trial.server["head/weight"]).any(dim=1)
    assert moved.nonzero().flatten().tolist() == [3, 4, 5]
    assert set(trial.uploads()[-1]) == own | {"rows/weight", "rows/bias", "count"}


def test_the_contrastive_loss_by_hand():
    z, settings = torch.tensor([[1.0, 0.0], [0.0, 1.0]]), Settings()
    assert contrastive(z, z, None, settings) == 0
    assert contrastive(z, z + 0.01, None, settings) == pytest.approx(1000 * 4e-4, rel=1e-4)
    assert contrastive(z, z, z + 0.1, settings) == pytest.approx(1 - 10 * 0.04, rel=1e-4)
    assert contrastive(z, z, z + 1, settings) == 0


def test_attraction_and_repulsion_both_act_in_training(world):
    def drift(attraction):
        trial = world.trial("fed_cprompt", epochs=8, attraction=attraction)
        return distance(trial.train(), {"0/prompt": trial.server["0/prompt"]})

    assert drift(1000) < 0.7 * drift(0)
    on, off = (world.trial("fed_cprompt", repulsion=r, margin=1e3).learn(2) for r in (10, 0))
    assert not changed(within("0", on.server), within("0", off.server))
    assert changed(within("1", on.server), within("1", off.server))


def test_old_components_are_used_and_unopened_ones_are_not(world):
    trial = world.trial("fed_cprompt").learn(2)
    before = trial.logits()
    trial.server["2/prompt"] = trial.server["2/prompt"] + 1
    assert trial.logits(message=trial.deployed()).equal(before)
    trial.server["0/prompt"] = trial.server["0/prompt"] + 1
    assert not torch.allclose(trial.logits(message=trial.deployed()), before, atol=1e-3)


def test_fewer_components_than_tasks_are_refused(world):
    with pytest.raises(UserError, match="2 components among 3 tasks"):
        world.trial("fed_cprompt", components=2)


def test_training_builds_on_the_old_components(world):
    def upload(shift):
        trial = world.trial("fed_cprompt", attraction=0, repulsion=0).learn()
        trial.server["0/prompt"] = trial.server["0/prompt"] + shift
        return trial.train(task=1)

    assert changed(upload(0), upload(1))


def test_the_unlearned_head_ranks_the_classes_as_clip_does(world):
    method, classes = world.trial("fed_cprompt").method, tuple(range(9))
    tokens = torch.from_numpy(world.features["class_token"])
    found = method.head(method.unlearned_head(9), classes)(tokens)
    clips = method.compare(found.image, method.template(classes)).logits
    lengths = found.image.norm(dim=1, keepdim=True) / method.feature_length
    torch.testing.assert_close(found.logits, clips * lengths, atol=1e-4, rtol=1e-4)
