"""What every registered method must do. It is the suite behind `fedduet check`."""

import re

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from fedduet.check.elsewhere import ELSEWHERE, Elsewhere
from fedduet.check.plugin import uses_gradients
from fedduet.check.world import TASKS, World, changed, same, tiny_model
from fedduet.federation.link import Link
from fedduet.federation.repeatability import CLIENT_ORDER, broken_rule
from fedduet.plugins.registry import FULL_TUNING, method_names

every = pytest.mark.every_method()
every_gradient = pytest.mark.every_method(gradient=True)

ON_HOST = "States must lie on the host. The usual cause is a missing `keep` or `snapshot`."

# Random towers have no knowledge to build on, so learning takes high rates and no brakes.
LONG = {"rounds": 10, "epochs": 10, "batch_size": 18}
EAGER = {
    **{name: {"lr": 1e-3} for name in FULL_TUNING},
    "fedclip": {"weight_decay": 0, "lr": 3e-2},
    # Without their softmax or at a higher rate, the CPU's rounding decides these two scores.
    "fedknow": {**LONG, "dropout": 0, "weight_decay": 0, "lr": 1e-3},
    "fedweit": {**LONG, "dropout": 0, "lr": 1e-3},
    "moafcl": {**LONG, "weight_decay": 0, "lr": 3e-3, "adapters": 1},
    "pfedmoap": {**LONG, "optimiser": "adam"},
    "powder": {**LONG, "lr": 0.05},
    "stsa": {"penalty": 100},
}
# The entries of a client's state that the method uploads by design. All else is private.
PUBLIC = {"pfedmoap": "context", "fedweit": "model/.*(base|sparse)", "powder": ".*"}


@every
def test_it_learns_a_small_task(world, method, pytestconfig):
    trial = world.trial(method)
    if not trial.method.has_exchanges():
        if method == "zeroshot":  # the task is one that the untrained towers cannot do
            assert trial.learn().score() < 50
            return
        pytest.skip("it has no exchange, so there is nothing for it to learn")
    brief = {"rounds": 6, "epochs": 4, "lr": 1e-2} if uses_gradients(method) else {}
    tries = [brief | EAGER.get(method, {}) | pytestconfig.getoption("learn_with")]
    if uses_gradients(method) and tries == [brief]:
        tries += [LONG | {"optimiser": "adam", "lr": lr} for lr in (1e-2, 1e-3)]
    scores = (world.trial(method, (18, 18), **settings).learn().score() for settings in tries)
    assert any(score > 80 for score in scores), (
        "A method must learn three easy classes to over 80%. The usual cause is a rate that is too "
        "low for random towers; give another, as in --learn-with lr=0.1 rounds=20. Or else its "
        "predictor does not load what was trained."
    )


def trained_values(trial):
    """How many values each method's definition trains in a client's round, on the tiny model."""
    generator = 48 * 64 + 64 + 64 * 8 * 16 + 8 * 16
    adapters = sum(
        depth * (2 * (2 * width * 32 + 32) + 9 * width + 2 * 8 * width)
        for width, depth in ((48, 3), (16, 2))
    )
    duet = {adapters, 4 * 16 + 4 * 32 * 32}
    return {
        **{n: {sum(p.numel() for p in trial.backbone.model.parameters())} for n in FULL_TUNING},
        "fedclip": {2 * (32 * 32 + 32)},
        "pfedmoap": {16 * 16 + 4 * (8 * 8 + 8)},
        "fedknow": {48 * 64 + 64, 65 * 8 * 16, generator, generator - 64 - 8 * 16},
        "moafcl": {generator, 48 * 32 + 32 + 32 * 2 + 2},  # the second is the server's gate
        "fedweit": {2 * generator + 2 * 3},
        "fed_cprompt": {2 * 33 * 10 * 48 + 3 * (48 + 1)},
        "powder": {1 * 10 * 10 * 48 + 3 * (48 + 1)},
        "stsa": {3 * (2 * 48 * 64 + 64 + 48) + 9 * 48 + 1},
        "lorm": {3 * 16 * (5 * 48 + 192) + 3 * (48 + 1)},  # either factor, and the task's rows
        "fedduet": duet,
        "local_only": duet,
    }


@every_gradient
def test_only_the_intended_parameters_change(world, method):
    trial, sizes, reached = world.trial(method), set(), {}

    def watch(optimiser, *_):
        parameters = [p for group in optimiser.param_groups for p in group["params"]]
        size = sum(p.numel() for p in parameters)
        sizes.add(size)
        for i, p in enumerate(parameters):
            reached[size, i] = reached.get((size, i)) or (p.grad is not None and p.grad.any())

    with register_optimizer_step_pre_hook(watch):
        trial.learn(2)
    assert all(reached.values()), (
        "Every parameter in an optimiser must get a gradient. The usual cause is a layer that the "
        "loss does not use, or a detach() or no_grad() on the way to it."
    )
    moved = changed(world.model.state_dict(), trial.backbone.model.state_dict())
    unfrozen = {name for name, p in trial.backbone.model.named_parameters() if p.requires_grad}
    assert moved == unfrozen, (
        "The backbone's weights must change exactly where they are unfrozen. The usual cause is "
        f"writing into the backbone in place of attaching to it: {sorted(moved ^ unfrozen)[:3]}."
    )
    if method in method_names():
        assert sizes == trained_values(trial)[method]
        assert unfrozen == (set(world.model.state_dict()) if method in FULL_TUNING else set())


def leaks(trial, public):
    """The private entries that an upload repeats, other than copies of what was downloaded."""
    found, downloaded = set(), []

    def among(value, others):
        return any(
            value.numel() == o.numel() and value.flatten().equal(o.flatten()) for o in others
        )

    def tap(direction, client, payload):
        if direction == "down":
            downloaded.extend(payload.values())
            return
        for name, value in trial.clients[client].items():
            sent = not re.fullmatch(public, name) and among(value, payload.values())
            if sent and not among(value, downloaded):
                found.add(name)

    trial.federation._tap = tap
    trial.learn(2)
    return found


@every
def test_private_state_is_never_sent(world, method, pytestconfig):
    sent = leaks(world.trial(method), PUBLIC.get(method, pytestconfig.getoption("public")))
    assert not sent, (
        f"A client's state is private, and an upload repeats {sorted(sent)[:3]}. If that is meant, "
        "name those entries with --public REGEX."
    )


@every
def test_counted_bytes_equal_the_tensors_sent(world, method, monkeypatch):
    expected, held, down, up = {"down": 0, "up": 0}, {}, Link.down, Link.up

    def spy_down(link, message):
        for name, value in message.items():
            if held.get((link.client, name)) != (content := value.numpy().tobytes()):
                held[link.client, name] = content
                expected["down"] += len(content)
        return down(link, message)

    def spy_up(link, message):
        expected["up"] += sum(len(value.numpy().tobytes()) for value in message.values())
        return up(link, message)

    monkeypatch.setattr(Link, "down", spy_down)
    monkeypatch.setattr(Link, "up", spy_up)
    log = world.trial(method).learn(2).federation.log
    counted = {way: sum(entry[f"bytes_{way}"] for entry in log) for way in expected}
    assert counted == expected, (
        "Traffic is counted from the tensors that change. The usual cause of a miscount is that a "
        "tensor in a state or message is changed in place. Replace its entry instead."
    )
    if method in method_names():
        communicates = method not in ("zeroshot", "local_only")
        assert [bool(count) for count in counted.values()] == [communicates] * 2


@every
def test_client_order_changes_nothing(world, method):
    forward, backward = world.trial(method, (16, 9, 5)), world.trial(method, (16, 9, 5))
    backward.federation.order = [2, 0, 1]
    why = "A rule is broken: " + CLIENT_ORDER
    assert same(forward.learn(2).states(), backward.learn(2).states()), why
    assert forward.federation.log == backward.federation.log, why
    assert forward.logits(client=1).equal(backward.logits(client=1)), why


@every
def test_it_repeats_and_resumes(world, method):
    def start():
        trial = world.trial(method, (4, 4))
        return trial.federation, trial.images

    owners = np.full(len(world.store), -1)
    for task in TASKS[:2]:
        owners[world.store.task_rows(task, test=False)[::6]] = [0, 1] * 3
    rule = broken_rule(start, TASKS[:2], owners)
    assert not rule, f"A rule is broken: {rule}"


def assert_finite(trial):
    why = (
        "States and logits must stay finite. The usual cause is a division by the number of a "
        "client's or a class's images, which may be 0, or a spread taken over one image."
    )
    assert all(value.isfinite().all() for state in trial.states() for value in state.values()), why
    assert all(trial.logits(client=c).isfinite().all() for c in range(len(trial.sizes))), why


@every
def test_clients_with_0_1_and_15_images(world, method):
    trial = world.trial(
        method, (0, 1, 15), **({"batch_size": 16} if uses_gradients(method) else {})
    )
    trial.learn()
    assert not trial.uploads(0), "A client without images must not be called."
    trial.sizes = (15, 0, 1)  # one client joins late, and one misses a task
    trial.learn()
    trial.sizes = (0, 1, 0)
    assert_finite(trial.learn())


@every_gradient
def test_partial_participation_with_random_crops(world, method):
    trial = world.trial(method, (6, 6, 6, 6), participation=0.25, random_crop=True).learn(2)
    rounds = (e for e in trial.federation.log if 0 <= e["round"] < trial.method.rounds)
    assert all(len(entry["clients"]) == 1 for entry in rounds), (
        "With participation=0.25, one client of four takes part in a round. The usual cause is "
        "that the method's Settings replace `loop_schedule`."
    )
    assert_finite(trial)


@pytest.fixture(scope="module")
def mislabelled(tmp_path_factory):
    return World(tmp_path_factory.mktemp("store"), tiny_model(), test_shift=1)


@every
def test_test_labels_influence_no_weight(world, mislabelled, method):
    unscored, scored = world.trial(method).learn(2), mislabelled.trial(method)
    for _ in range(2):
        scored.learn().score()
    assert same(unscored.states(), scored.states()), (
        "Scoring must not change later training. The usual cause is a predictor that leaves a "
        "module in eval() or changes a state, or randomness without a seed."
    )


@every
def test_predictions_ignore_the_rest_of_the_batch_unless_declared(world, method):
    trial = world.trial(method).learn(2)
    rows = trial.test_rows()
    alone = torch.allclose(trial.logits(rows)[:2], trial.logits(rows[:2]), atol=1e-4)
    assert alone or trial.about.batch_dependent, (
        "An image's prediction must not depend on the rest of its batch. The usual cause is a "
        "BatchNorm or dropout without eval(). If it is meant, say About(batch_dependent=True)."
    )
    if method in method_names():
        assert alone != trial.about.batch_dependent


class Waits(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        names = "_local_scalar_dense|nonzero|unique|masked_select|aten.equal|check_errors"
        self.count += bool(re.search(names, str(operation)))
        return operation(*args, **kwargs or {})


@every_gradient
def test_more_steps_make_the_host_wait_no_more(world, method):
    counts = []
    for epochs in (2, 3):
        trial = world.trial(method, (4,), epochs=epochs)
        with Waits() as waits:
            trial.learn(2)
        counts.append(waits.count)
    assert counts[0] == counts[1], (
        "A training step must not make the host wait for the GPU. The usual cause is .item(), "
        "float(), .unique(), a boolean mask or an `if` on a tensor in the loss."
    )
    assert counts[0] or method not in method_names()  # `fit` waits once a round, for its notes


@every
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_it_runs_in_16_bits_with_float32_weights(world, method, precision):
    trial = world.trial(method, (4, 4))
    trial.backbone.precision = precision
    assert_finite(trial.learn(2))
    assert not any(v.dtype == precision for state in trial.states() for v in state.values()), (
        "States must be kept in float32. The usual cause is storing tokens from inside a tower, "
        "which may be in 16 bits. Call .float() on them."
    )


def gradient_in(precision, start):
    """Of a client's third step in the second task, when it has left its download. For a method
    that trains in the first task alone, of its third step there."""
    found = []

    def watch(optimiser, *_):
        parameters = [p for group in optimiser.param_groups for p in group["params"]]
        found.append(torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]))

    for earlier in (1, 0):
        trial = start()
        trial.learn(earlier).backbone.precision = precision
        with register_optimizer_step_pre_hook(watch):
            trial.learn()
        if found:
            break
    if not found:
        pytest.skip("it takes no optimiser step")
    return found[:3][-1]


@every_gradient
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_the_16_bit_gradient_points_the_way_of_float32s(world, method, precision):
    exact, rounded = (
        gradient_in(kind, lambda: world.trial(method, (24,), rounds=1, lr=3e-5))
        for kind in (torch.float32, precision)
    )
    assert torch.cosine_similarity(exact.double(), rounded.double(), dim=0) > 0.95, (
        "Training in 16 bits must follow float32. The usual cause is a loss that is a small "
        "difference of the towers' outputs. Compute it under `with self.backbone.float32():`."
    )


@every
def test_tensors_follow_the_chosen_device(world, method):
    with Elsewhere() as elsewhere:
        trial = world.trial(method, (4, 4), device=ELSEWHERE).learn(2)
        trial.score()
        on_device = map(elsewhere.holds, trial.backbone.model.parameters())
        assert all(on_device), "The backbone must stay on `self.device`. Do not move it."
        assert not any(elsewhere.holds(v) for s in trial.states() for v in s.values()), ON_HOST


@every
@pytest.mark.gpu
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_it_runs_on_a_gpu(world, method, precision):
    trial = world.trial(method, device="cuda")
    if precision == torch.float16:  # bfloat16 is the default where the GPU has it
        trial.backbone.precision = precision
    assert_finite(trial.learn(2))
    assert all(value.is_cpu for state in trial.states() for value in state.values()), ON_HOST
