import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

from cafm import UsageError, make
from cafm.components.objectives.afm import GradientNormalizer
from cafm.core.contracts.data import Cursor
from cafm.core.contracts.training import Batch, Losses
from cafm.core.generator import Generator
from cafm.core.registry import find
from cafm.training.costs import parameter_count
from tests.helpers import ON_DIGITS, SHORT, SHORT_CAFM, TINY, TinyBuilder, labels, randomized, trainer_for


def batch_for(name, discrete=False):
    torch.manual_seed(0)
    x, noise = torch.randn(2, 4, *TINY[name]["shape"])
    t = torch.tensor([0.2, 0.5, 0.7, 1.0])
    return Batch(
        x, noise, t, labels([0, 1, 5, 2]), torch.tensor([0.1, 0.4995, 0.0, 0.5]) if discrete else None
    )


@pytest.mark.parametrize("metric", [None, [[2, 1, 0], [1, 2, 0], [0, 0, 3]]])
def test_flow_matching_under_a_metric(metric):
    objective, (x, noise, t, condition, *_) = make("FM", metric=metric), batch_for("MLP")
    models = objective.models(TinyBuilder("MLP"))
    error = models["generator"](torch.lerp(x, noise, t[:, None]), t, condition) - (noise - x)
    matrix = torch.tensor(metric).float() if metric else torch.eye(3)
    loss = objective("generator", models, batch_for("MLP"), 0).terms["matching"]
    torch.testing.assert_close(loss, (error @ matrix * error).mean())


def test_sharpness_weighs_differences_between_neighbours():
    objective, batch = make("FM", sharpness=2), batch_for("SiT")
    terms = objective("generator", objective.models(TinyBuilder("SiT")), batch, 0).terms
    error = batch.noise - batch.x  # a fresh SiT gives 0
    edges = (error[..., 1:] - error[..., :-1]).square().sum() + (
        error[:, :, 1:] - error[:, :, :-1]
    ).square().sum()
    torch.testing.assert_close(terms["sharpness"], 2 * edges / error.numel())


@pytest.mark.parametrize("metric", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[1, 0]]])
def test_only_a_positive_definite_metric_is_taken(metric):
    with pytest.raises(UsageError, match=r"FM\.metric must be"):
        make("FM", metric=metric)


@pytest.mark.parametrize("name", TINY)
def test_separate_and_naive_logits(name):
    x, w, t, condition, *_ = batch_for(name)
    separate, naive = (randomized(make(kind, build=TinyBuilder(name))) for kind in ("Separate", "Naive"))
    expected = (separate.slope(x, t, condition) * w).flatten(1).sum(1) + separate.offset(x, t, condition)
    torch.testing.assert_close(separate(x, t, condition, torch.stack([x, w])).logits[1], expected)
    expected = naive.network(torch.cat([x, w], dim=1), t, condition)
    torch.testing.assert_close(naive(x, t, condition, torch.stack([x, w])).logits[1], expected)


def test_reverse_mode_refuses_batch_norm():
    builder = TinyBuilder("MLP")
    builder.discriminator = lambda: nn.Sequential(nn.BatchNorm1d(3))
    with pytest.raises(UsageError, match="BatchNorm"):
        make("JVP", build=builder)


def test_batch_norm_works_in_forward_mode():
    class Normed(nn.Sequential):
        def forward(self, x, t, condition):
            return super().forward(x)[:, 0]

    builder = TinyBuilder("MLP")
    builder.discriminator = lambda: Normed(nn.BatchNorm1d(3))
    x, w, t, condition, *_ = batch_for("MLP")
    assert make("JVP", build=builder, mode="forward")(x, t, condition, w[None]).logits.isfinite().all()


def test_what_would_broadcast_is_refused():
    class Column(nn.Module):
        def forward(self, x, t, condition):
            return x[:, :1] * t[:, None]

    builder = TinyBuilder("MLP")
    builder.discriminator = Column
    x, w, t, condition, *_ = batch_for("MLP")
    with pytest.raises(UsageError, match=r"must return the shape \(4,\), not \(4, 1\)"):
        make("JVP", build=builder)(x, t, condition, w[None])
    with pytest.raises(UsageError, match="must return that of x"):
        Generator(Column(), make("Linear"))(x, t, condition)
    with pytest.raises(UsageError, match="must be a scalar"):
        Losses({"forgot_the_mean": t})


def test_afm_losses_and_its_normalised_gradient():
    regularizers = [make("OptimalTransport", weight=0.25), make("Centering", weight=0.01)]
    objective = make("AFM", contrastive=make("Relativistic"), regularizers=regularizers)
    models = {name: randomized(model) for name, model in objective.models(TinyBuilder("MLP")).items()}
    generator, discriminator = models.values()
    batch = x, noise, s, condition, t, _ = batch_for("MLP", discrete=True)._replace(noise_scale=2)

    x_s = torch.lerp(x, noise, s[:, None])
    fake = x_s + (t - s)[:, None] * generator(x_s, s, condition, t)
    torch.manual_seed(1)
    real_logit = discriminator(torch.lerp(x, 2 * torch.randn_like(x), t[:, None]), t, condition)
    fake_logit = discriminator(fake, t, condition)
    adversarial = softplus(real_logit - fake_logit).mean()
    transport = 0.25 * ((fake - x_s).square().mean(1) / (s - t).clamp(min=0.001)).mean()
    (arriving,) = torch.autograd.grad(adversarial, fake, retain_graph=True)
    size = (0.1 * arriving.numel() * arriving.square().sum()).sqrt()
    expected = torch.autograd.grad(adversarial / (size + 1e-8) + transport, list(generator.parameters()))

    torch.manual_seed(1)
    terms = objective("discriminator", models, batch, 0).terms
    torch.testing.assert_close(terms["adversarial"], softplus(fake_logit - real_logit).mean())
    torch.testing.assert_close(terms["centering"], 0.01 * (real_logit + fake_logit).square().mean())
    torch.manual_seed(1)
    terms = objective("generator", models, batch, 1).terms
    torch.testing.assert_close(terms, {"adversarial": adversarial, "optimal_transport": transport})
    torch.testing.assert_close(
        torch.autograd.grad(sum(terms.values()), list(generator.parameters())), expected
    )


def test_the_running_size_advances_once_a_step_and_ignores_nan():
    normalizer = GradientNormalizer()
    for value in (1.0, 3.0, torch.nan):  # three micro-batches: m = 0.1 × mean(1, 9)
        normalizer.for_step(0)(torch.tensor([value]))
    assert normalizer.for_step(1)(torch.tensor([2.0])).item() == pytest.approx(
        2 / (0.9 * 0.5 + 0.1 * 4) ** 0.5
    )


VARIANTS = {
    "FM": ["gin/small/fm.gin", *SHORT],
    "FM, GVP, noise": ["gin/small/fm.gin", *SHORT, "Run.interpolant=@GVP()", "NETWORK.prediction=noise"],
    "FM, VP, unconditional": [
        "gin/small/fm.gin",
        *SHORT,
        "Run.interpolant=@VP()",
        "Data.conditioner=@Unconditional",
    ],
    "AFM": ["gin/small/afm.gin", *SHORT, "JUMPS=2"],
    "AFM, any step": ["gin/small/afm.gin", *SHORT, "Run.times=@AnyStep()"],
    **{
        f: ["gin/small/cafm.gin", *SHORT_CAFM, f"CAFM.formulation=@{f}"] for f in ("JVP", "Separate", "Naive")
    },
    **{
        c: ["gin/small/cafm.gin", *SHORT_CAFM, f"CAFM.contrastive=@{c}()"]
        for c in ("Hinge", "NonSaturating", "Relativistic")
    },
    "penalties, bf16": [
        "gin/small/cafm.gin",
        *SHORT_CAFM,
        "CAFM.regularizers=[@R1(), @R2()]",
        "PRECISION=bf16",
    ],
}


@pytest.mark.parametrize("network", ON_DIGITS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_trains_every_network(variant, network):
    file, *overrides = (text.replace("NETWORK", network) for text in VARIANTS[variant])
    trainer = trainer_for(file, *overrides, *ON_DIGITS[network])
    before = {
        name: [p.clone() for p in randomized(player.model).parameters()]
        for name, player in trainer.players.items()
    }
    batches = trainer.data.source.batches(Cursor(0, 8))
    for step in range(5):
        _, (*_, update) = trainer.step(step, trainer.micro_batches(step, next(batches)))
        assert 0 < update["gradient_norm"] < torch.inf
    for name, player in trainer.players.items():
        moved = sum((p != old).sum() for p, old in zip(player.model.parameters(), before[name], strict=True))
        assert moved > parameter_count(player.model) / 2


@pytest.mark.parametrize(("prediction", "floor"), [("data", 0.05), ("data", 0), ("noise", 0)])
def test_d_cannot_tell_a_perfect_generator_from_the_data(prediction, floor):
    batch = batch_for("MLP")
    batch = batch._replace(t=torch.linspace(0, 1, len(batch.t)).clamp(0.01, 0.99))

    class Oracle(nn.Module):
        def forward(self, x, t, condition):
            return batch.x if prediction == "data" else batch.noise

    def gap(**options):
        objective = make("CAFM", formulation=find("JVP").cls, contrastive=make("Hinge"), **options)
        models = objective.models(TinyBuilder("MLP")) | {"generator": Generator(Oracle(), make("Linear"))}
        statistics = objective("discriminator", models, batch, 0).statistics
        return abs(statistics["logit_real"] - statistics["logit_fake"])

    Oracle.prediction, Oracle.floor = prediction, floor
    torch.manual_seed(0)
    assert gap() < 1e-5 < 1e-3 < gap(damp_real=False)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_frozen_batch_norm_keeps_its_statistics(mode):
    class Normed(nn.Sequential):
        def forward(self, x, t, condition):
            return super().forward(x).square().sum(1)

    norm = nn.BatchNorm1d(3, eps=0.5).eval()
    norm.running_mean.fill_(3)
    builder = TinyBuilder("MLP")
    builder.discriminator = lambda: Normed(norm)
    x, w, t, condition, *_ = batch_for("MLP")
    logits = make("JVP", build=builder, mode=mode)(x, t, condition, w[None]).logits[0]
    torch.testing.assert_close(logits, (2 * (x - 3) / 1.5 * w).sum(1))


def test_reverse_mode_refuses_any_discriminator_whose_samples_interact():
    class MinibatchDeviation(nn.Linear):
        def forward(self, x, t, condition):
            return super().forward(x + x.std(0))[:, 0]

    builder = TinyBuilder("MLP")
    builder.discriminator = lambda: MinibatchDeviation(3, 1)
    x, w, t, condition, *_ = batch_for("MLP")
    with pytest.raises(UsageError, match="depends on the others"):
        make("JVP", build=builder)(x, t, condition, w[None])
