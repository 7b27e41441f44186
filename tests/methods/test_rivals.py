import pytest
import torch

from fedduet.methods.lorm import merge_a, merge_b
from fedduet.methods.stsa import estimate_gram


def test_lorms_merges_minimise_the_distance_to_the_clients_outputs():
    torch.manual_seed(0)
    a, b, grams = torch.randn(3, 2, 6), torch.randn(3, 5, 2), torch.rand(3, 6) + 0.1
    best_a = merge_a(list(a), list(grams)).requires_grad_()
    best_b = merge_b(list(b), a[0], list(grams)).requires_grad_()
    errors = torch.stack([b[0] @ (best_a - a), (best_b - b) @ a[0]])
    (errors.square() * grams[:, None]).sum().backward()
    assert max(best_a.grad.abs().max(), best_b.grad.abs().max()) < 1e-4


def test_stsas_estimate_of_the_gram_matrix_is_unbiased():
    torch.manual_seed(0)
    x = torch.randn(2000, 5, 4, 3).double() + torch.tensor([1.0, 2.0, 0.0])
    estimates = [estimate_gram(draw.sum(1)[:, None], torch.full((5, 1), 4.0)) for draw in x]
    exact = torch.einsum("dgni,dgnj->ij", x, x) / len(x)
    assert (torch.stack(estimates).mean(0) - exact).abs().max() < 1


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("stsa", {"penalty": 100}),
        ("stsa", {"penalty": 100, "groups": 5}),
        ("lorm", {"epochs": 4, "lr": 1e-2}),
    ],
)
def test_they_learn_two_tasks(world, method, settings):
    assert world.trial(method, (18, 18), **settings).learn(2).score() > 60
