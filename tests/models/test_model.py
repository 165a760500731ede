import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import cafm
from cafm.models.guidance import GuidedField
from cafm.parallel.share import Share
from tests.gaussians import gaussian_model
from tests.helpers import FIXTURES


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(batch=st.integers(1, 9), count=st.integers(1, 9), seed=st.integers(-(2**70), 2**70))
def test_a_sample_depends_only_on_its_seed_index_and_condition(batch, count, seed):
    model = gaussian_model(sampler=cafm.make("EulerMaruyama", steps=3), guidance=2)
    conditions = [i % 3 for i in range(9)]
    everything = model.sample(conditions, seed)
    assert torch.equal(model.sample(conditions[:count], seed, batch), everything[:count])
    assert torch.equal(
        model.sample_batch([conditions[count - 1]], [count - 1], seed)[0], everything[count - 1]
    )
    assert not torch.isin(model.sample(conditions, seed + 1), everything).any()


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(count=st.integers(1, 60), batch=st.integers(1, 9), ranks=st.integers(1, 9))
def test_ranks_cover_every_sample_once_in_equally_many_turns(count, batch, ranks):
    spans = [Share(count, batch, rank, ranks).spans() for rank in range(ranks)]
    assert sorted(i for turns in spans for span in turns for i in span) == list(range(count))
    assert len({len(turns) for turns in spans}) == 1


def test_sampling_leaves_the_random_state_and_the_training_mode_alone():
    model, modes = gaussian_model(), set()
    model.generator.network.register_forward_pre_hook(lambda network, _: modes.add(network.training))
    before = torch.get_rng_state()
    model.sample([0, 1])
    assert torch.equal(torch.get_rng_state(), before)
    assert modes == {False}
    assert model.generator.training


def test_conditions_of_different_lengths_are_guided_in_two_calls():
    model = gaussian_model(guidance=2)
    x, condition, empty = torch.ones(2, 2), model.condition([0, 1]), model.condition([None, None])
    padded = [TensorDict({**c, "text": torch.zeros(2, n)}, [2]) for c, n in ((condition, 5), (empty, 1))]
    together, apart = (
        GuidedField(model.generator, model.sampling, *pair)(x, 0.5) for pair in ((condition, empty), padded)
    )
    assert torch.equal(together, apart)
    assert [batch for _, batch in model.generator.network.calls] == [4, 2, 2]


def test_classes_may_come_as_numbers_of_numpy_or_torch():
    model = gaussian_model()
    assert model.sample([np.int64(1), torch.tensor(2)]).equal(model.sample([1, 2]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model.sample([]), "at least one"),
        (lambda model: model.sample([1.9]), "as an int, .* not 1.9"),
        (lambda model: model.sample(1.9), "as an int"),
        (lambda model: model.velocity(np.zeros((1, 2)), 0.5), "torch.as_tensor"),
        (lambda model: model.velocity(torch.zeros(1, 2).double(), 0.5), "dtype=torch.float32"),
        (lambda model: model.velocity(torch.zeros(1, 2), 500), "between 0"),
        (lambda model: model.velocity(torch.zeros(2, 2), torch.tensor([0.5, -1])), "between 0"),
        (lambda model: model.with_sampling(sampler="Euler"), r'cafm.make\("Euler"\)'),
        (lambda _: cafm.make("Evaluation", metrics=["Frechet"]), r'cafm.make\("Frechet"\)'),
        (lambda _: cafm.make("Evaluation").score("runs/x"), "cafm.load"),
        (lambda model: cafm.make("Evaluation").score(model.sample(0)), "not a Tensor"),
        (lambda model: cafm.make("Evaluation").score_data(model.sample(0)), r"\.npz file"),
    ],
)
def test_mistakes_from_python_are_named(mistake, message):
    with pytest.raises(cafm.UsageError, match=message):
        mistake(gaussian_model())


def test_sampling_leaves_a_loaded_model_in_evaluation_mode():
    model = cafm.load(FIXTURES / "run_v1")
    model.sample([None])
    assert not any(module.training for module in model.generator.network.modules())
