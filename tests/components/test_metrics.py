import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cafm
from cafm.core.contracts.evaluation import Features, Moments
from cafm.evaluation.frechet import RunningMoments, frechet_distance, moments_of


def cloud(count, width, seed, offset=0.0):
    random = torch.Generator().manual_seed(seed)
    mixing = torch.eye(width) + 0.3 * torch.randn(width, width, generator=random) / width**0.5
    return torch.randn(count, width, generator=random) @ mixing + offset


def measure(name, fake, real, **settings):
    return cafm.make(name, **settings)(*(Features(moments=moments_of(x), vectors=x) for x in (fake, real)))


def fidelity(module):
    return pytest.importorskip(f"torch_fidelity.{module}")


def test_frechet_matches_scipy_and_torch_fidelity():
    fake, real = cloud(400, 48, 0), cloud(300, 48, 1, 0.2)
    (m1, s1), (m2, s2) = ((x.double().mean(0).numpy(), np.cov(x.double().numpy().T)) for x in (fake, real))
    expected = np.square(m1 - m2).sum() + np.trace(s1 + s2 - 2 * scipy.linalg.sqrtm(s1 @ s2).real)
    assert measure("Frechet", fake, real)["fd"] == pytest.approx(expected, rel=1e-10)
    fid = fidelity("metric_fid")
    theirs = fid.fid_statistics_to_metric(
        *(fid.fid_features_to_statistics(x.double()) for x in (fake, real)), False
    )
    assert theirs["frechet_inception_distance"] == pytest.approx(expected, rel=1e-10)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(*[st.sampled_from([0.0, 0.01, 1.0, 30.0])] * 2), min_size=1, max_size=12))
def test_frechet_has_its_closed_form_for_commuting_and_singular_covariances(deviations):
    first, second = torch.tensor(deviations, dtype=torch.float64).T
    turn = torch.linalg.qr(cloud(len(first), len(first), 0).double()).Q
    a, b = (Moments(mean + 0 * d, turn * d**2 @ turn.T) for mean, d in ((0, first), (2, second)))
    expected = 4 * len(first) + float((first - second).square().sum())
    assert frechet_distance(a, b) == pytest.approx(expected, rel=1e-9)
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-9)


def test_frechet_is_right_with_far_fewer_samples_than_features():
    fake, real = cloud(10, 512, 0).double(), cloud(700, 512, 1).double()
    x, y = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (fake, real))
    spread = x.square().sum() + y.square().sum() - 2 * scipy.linalg.svdvals(x @ y.T).sum()
    expected = float((fake.mean(0) - real.mean(0)).square().sum() + spread)
    assert measure("Frechet", fake, real)["fd"] == pytest.approx(expected, rel=1e-11)


def test_running_moments_equal_those_of_all_rows():
    rows, running = cloud(100, 5, 0, offset=1000), RunningMoments(5, torch.device("cpu"))
    for part in rows.split(7):
        running.add(part)
    torch.testing.assert_close(running.moments(100), moments_of(rows))


def test_unit_distance_ignores_length():
    fake, real = cloud(200, 8, 0, 1), cloud(200, 8, 1, 2)
    unit = [x / x.norm(dim=1, keepdim=True) for x in (fake, real)]
    expected = 100 * measure("Frechet", *unit)["fd"]
    assert measure("UnitFrechet", 3 * fake, real)["unit_fd"] == pytest.approx(expected, rel=1e-5)


def inception_score(logits, **settings):
    return cafm.make("InceptionScore", **settings)(Features(logits=logits), Features())["is"]


def test_inception_score_matches_torch_fidelity_and_ignores_the_order():
    by_class = cloud(1003, 20, 0) + 8 * torch.eye(20)[torch.arange(1003) * 20 // 1003]
    shuffled = by_class[torch.randperm(1003, generator=torch.Generator().manual_seed(0))]
    ours = inception_score(by_class)
    assert inception_score(shuffled) == ours

    def theirs(logits, **options):
        return fidelity("metric_isc").isc_features_to_metric(logits, **options)["inception_score_mean"]

    assert ours == pytest.approx(theirs(by_class[by_class.double().logsumexp(1).argsort()]), rel=1e-12)
    assert ours == pytest.approx(theirs(shuffled), rel=0.02)  # other random splits
    assert inception_score(by_class, splits=1) == pytest.approx(theirs(by_class, splits=1), rel=1e-12)
    assert theirs(by_class, shuffle=False) < ours / 4


def test_inception_score_at_its_limits():
    assert inception_score(1e4 * torch.eye(10)[:7].repeat(3, 1), splits=1) == pytest.approx(7)
    assert inception_score(torch.ones(30, 5)) == pytest.approx(1)


def test_kernel_distance_matches_torch_fidelity():
    fake, real = cloud(300, 24, 0), cloud(200, 24, 1, 0.3)
    theirs = fidelity("metric_kid").kid_features_to_metric(
        fake.double(), real.double(), kid_subsets=7, kid_subset_size=50, verbose=False
    )
    ours = measure("KernelDistance", fake, real, subsets=7, size=50)["kid"]
    assert ours == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-10)


def test_kernel_distance_by_hand():
    fake, real = torch.tensor([[0.0], [1]]), torch.tensor([[1.0], [2]])
    assert measure("KernelDistance", fake, real) == {"kid": 1 + 27 - 2 * (1 + 1 + 8 + 27) / 4}


@pytest.mark.parametrize(("width", "offset"), [(2, 0), (24, 0), (24, 1000)])
def test_precision_and_recall_match_torch_fidelity(width, offset):
    fake, real = 0.9 * cloud(1100, width, 0) + offset, cloud(700, width, 1, 0.2) + offset
    theirs = fidelity("metric_prc").prc_features_to_metric(fake.double(), real.double(), verbose=False)
    assert 0.05 < theirs["recall"] < 0.99
    assert measure("PrecisionRecall", fake, real) == pytest.approx(
        {k: theirs[k] for k in ("precision", "recall")}
    )


def test_a_ball_includes_its_boundary():
    real, fake = torch.tensor([[0.0], [1], [2], [3]]), torch.tensor([[6.0], [6.5], [7], [7.5]])
    assert measure("PrecisionRecall", fake, real) == {"precision": 0.25, "recall": 0}
    with pytest.raises(cafm.UsageError, match="more than 3 samples"):
        measure("PrecisionRecall", fake[:3], real)
