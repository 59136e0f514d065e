import pytest
import torch
import torch.nn.functional as F

from selfsup.metrics.logistic import Solver, centre_and_normalize


def gradient_at(fit, loss, l2):
    weight, bias = (x.clone().requires_grad_() for x in fit[:2])
    total = loss(weight, bias) + l2 / 2 * weight.square().sum()
    return torch.cat([g.flatten() for g in torch.autograd.grad(total, (weight, bias))])


def test_each_fit_of_a_path_minimises_the_stated_objective():
    x, y = torch.randn(60, 5).double(), torch.arange(60) % 4
    strengths = [10, 0.5]
    fits = Solver(True, 1e-6, 500).path(x, y, 4, strengths)
    for l2, fit in zip(strengths, fits, strict=True):
        gradient = gradient_at(
            fit, lambda w, b: F.cross_entropy(F.linear(x, w, b), y, reduction='sum'), l2
        )
        assert fit.converged and gradient.abs().max() < 1e-3


def test_several_labels_are_fitted_one_by_one_without_the_uncounted():
    x, y = torch.randn(80, 5).double(), torch.randint(-1, 2, (80, 3))
    (fit,) = Solver(True, 1e-6, 500).path(x, y, 3, [2.0])

    def loss(weight, bias):
        return F.binary_cross_entropy_with_logits(
            F.linear(x, weight, bias), (y == 1).double(), y >= 0, reduction='sum'
        )

    assert gradient_at(fit, loss, 2.0).abs().max() < 1e-3


def test_many_classes_do_not_end_the_fit_before_it_starts():
    # The mean loss's first gradient is below scikit-learn's default tolerance here.
    x, y = 0.02 * centre_and_normalize(torch.randn(300, 64)), torch.arange(300)
    (fit,) = Solver(False, 1e-4, 300).path(x, y, 300, [0.025])
    assert fit.score(x, y)['top1'] == 100


@pytest.mark.parametrize('present', [[1, 3], [0, 2, 3]])
def test_classes_without_images_keep_the_others_numbers(present):
    y = torch.tensor(present).repeat(10)
    x = torch.eye(4)[y] + 0.05 * torch.randn(len(y), 4)
    (fit,) = Solver(True, 1e-4, 300).path(x, y, 4, [0.1])
    assert fit.score(x, y)['top1'] == 100


def test_correlated_features_of_any_scale_converge_in_few_steps():
    x = torch.randn(400, 12).double()
    y = (x[:, :4] + torch.randn(400, 4)).argmax(1)
    mixed = 5 + (x * torch.logspace(-2, 2, 12)) @ torch.linalg.qr(x[:12]).Q
    (fit,) = Solver(True, 1e-6, 60).path(mixed, y, 4, [1e-3])
    gradient = gradient_at(
        fit,
        lambda w, b: F.cross_entropy(F.linear(mixed, w, b), y, reduction='sum'),
        1e-3,
    )
    assert fit.converged and gradient.abs().max() < 0.1


@pytest.mark.parametrize('intercept', [False, True])
def test_a_collapsed_encoder_gets_a_finite_fit(intercept):
    x, y = torch.ones(9, 20), torch.tensor([0, 1, 2, 2, 2, 2, 2, 2, 2])
    (fit,) = Solver(intercept, 1e-8, 100).path(x, y, 3, [0.1])
    assert fit.converged and (fit.predict(x)[:, 0] == 2).all()


def test_a_fit_that_runs_out_of_iterations_says_so():
    x, y = torch.randn(60, 20), torch.arange(60) % 4
    assert not next(Solver(True, 1e-9, 2).path(x, y, 4, [1e-3])).converged
