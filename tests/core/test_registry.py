import pytest
import torch
from torch import nn

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.cli.catalogue import as_markdown
from cafm.core import registry
from cafm.core.contracts.flow import Coefficients
from tests.helpers import ROOT, TINY
from tests.pipelines import tiny_arguments
from tests.zimage import TINY_ZIMAGE

BUILT_IN = sorted(
    n for n, c in registry.components().items() if c.cls.__module__.startswith("cafm.components")
)
RAMP = {"start": 1, "end": 0, "length": 10}


@pytest.fixture
def arguments(request, tmp_path, tiny):
    """What each component needs to be built, and to be small."""

    def adversarial(*unsuitable):
        names = [name for name in registry.components("regularizer") if name in BUILT_IN]
        regularizers = [cafm.make(name, weight=1) for name in names if name not in unsuitable]
        return {"contrastive": cafm.make("LeastSquares"), "regularizers": regularizers}

    makers = {
        **{name: TINY[name].copy for name in TINY},
        "Held": lambda: {"points": [(0, 1), (5, 2)]},
        "Ramp": RAMP.copy,
        "Cosine": RAMP.copy,
        "AFM": lambda: adversarial("FMAnchor"),
        "CAFM": lambda: {"formulation": registry.find("JVP").cls, **adversarial()},
        "Replay": lambda: {"objective": cafm.make("CAFM", **makers["CAFM"]())},
        "Classifier": lambda: {"steps": 2},
        "VAE": lambda: {"model": str(request.getfixturevalue("tiny_vae"))},
        **tiny_arguments(tiny),
        "ZImage": TINY_ZIMAGE.copy,
        "Prompts": lambda: {"model": str(request.getfixturevalue("tiny_pipeline")), "width": 12},
        "Inception": lambda: {"weights": str(request.getfixturevalue("inception_weights"))},
        "DINOv2": lambda: {"weights": str(request.getfixturevalue("tiny_dinov2"))},
    }
    return lambda name: makers.get(name, dict)()


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_component_keeps_its_contract(name, arguments):
    assert cafm.check(name, **arguments(name)) is None


class Steep:
    def __call__(self, t):
        return Coefficients(1 - t**2, t, -t, torch.ones_like(t))


class Backwards:
    def __call__(self, t):
        return Coefficients(t, 1 - t, torch.ones_like(t), -torch.ones_like(t))


class Unreduced:
    def discriminator(self, real, fake):
        return fake - real

    def generator(self, real, fake):
        return -fake


class Swapped:
    def discriminator(self, real, fake):
        return (real - fake).mean()

    def generator(self, real, fake):
        return fake.mean()


class Overflowing:
    def discriminator(self, real, fake):
        return ((1 + (-real).exp()).log() + (1 + fake.exp()).log()).mean()

    generator = discriminator


class Counting:
    calls = 0

    def __call__(self, step):
        self.calls += 1
        return self.calls


class OwnGenerator:
    def __call__(self, count, device):
        return torch.rand(count, generator=torch.Generator().manual_seed(torch.seed()))


class Head(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.layer = nn.Linear(shape[-1], 1)

    def forward(self, x, t, condition):
        return self.layer(x).flatten(1)[:, :1]


class Mixing(Head):
    def forward(self, x, t, condition):
        return super().forward(x - x.mean(0), t, condition)[:, 0]


class Detaching(Head):
    def forward(self, x, t, condition):
        return super().forward(x, t, condition)[:, 0] * 0.01 + 5 * t.detach()


@pytest.mark.parametrize(
    ("kind", "cls", "message"),
    [
        ("interpolant", Steep, "α′ is 50.0% away from finite differences"),
        ("interpolant", Backwards, "t = 0 must be data"),
        ("contrastive", Unreduced, r"must be a scalar, but has the shape \(8,\)"),
        ("contrastive", Swapped, "must fall as real logits rise"),
        ("contrastive", Overflowing, "not finite"),
        ("curve", Counting, "step alone"),
        ("time sampler", OwnGenerator, "differ under one seed"),
        ("network", Head, r"has the shape \(3, 1\)"),
        ("network", Mixing, "depends on the others in its batch"),
        ("network", Detaching, "derivative in reverse mode is .* away from finite differences"),
    ],
)
def test_a_broken_contract_is_named(kind, cls, message):
    with pytest.raises(UsageError, match=f"{cls.__name__} breaks the contract.*{message}"):
        cafm.check(cafm.register(kind)(cls))


def test_registering_refuses_what_cannot_work():
    with pytest.raises(UsageError, match="Did you mean contrastive"):
        cafm.register("contrastiv")
    with pytest.raises(UsageError, match="lacks discriminator and generator"):
        cafm.register("contrastive")(type("Empty", (), {}))
    with pytest.raises(UsageError, match=r"registers Hinge, but so does cafm\.components"):
        cafm.register("contrastive", name="Hinge")(Swapped)


def test_keyword_catch_alls_do_not_swallow_mistakes():
    @cafm.register("curve")
    class Loose:
        def __init__(self, height=1, **others):
            pass

        def __call__(self, step):
            return 1

    with pytest.raises(UsageError, match="Did you mean height"):
        cafm.make("Loose", hieght=2)


def test_a_stored_component_is_rebuilt_but_its_module_is_never_imported():
    stored = registry.spec_of(cafm.make("Sampling", sampler=cafm.make("Euler", steps=3))).to_json()
    assert registry.rebuild(stored).sampler == cafm.make("Euler", steps=3)
    with pytest.raises(UsageError, match="Import this first"):
        registry.rebuild({"component": "Unknown", "module": "this", "arguments": {}})


def test_list_shows_parameters_and_defaults(capsys):
    assert main(["list", "schedule"]) == 0
    assert "Alternating(ratio=16, warmup=0" in capsys.readouterr().out
    assert main(["list", "schedules"]) == 2
    assert "Did you mean schedule" in capsys.readouterr().err


def test_the_component_reference_is_current(monkeypatch):
    ours = {name: c for name, c in registry.components().items() if c.cls.__module__.startswith("cafm.")}
    monkeypatch.setattr(registry, "_COMPONENTS", ours)
    assert (ROOT / "docs" / "components.md").read_text(encoding="utf-8") == as_markdown() + "\n"


@pytest.mark.parametrize(
    ("base", "attributes", "message"),
    [
        ("Frechet", {"higher_is_better": "yes"}, "`higher_is_better` must be True or False"),
        ("Frechet", {"needs": "moments"}, "`needs` must be a list"),
        ("Euler", {"adjustable": ("stepz",)}, "constructor lacks"),
        ("Words", {"padded": 3}, "`padded` must be a method"),
        ("Pixels", {"compress_and_encode": lambda self, x: x.float()}, "equal its two steps"),
        ("MLP", {"label_table": "absent"}, "not in its state dict"),
        ("MLP", {"any_size": 1}, "`any_size` must be True or False"),
        ("JiTFamily", {"network": "Absent"}, "registered network"),
        ("JiTFamily", {"format": None}, "go together"),
    ],
)
def test_optional_attributes_are_checked(base, attributes, message, monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())
    found = registry.find(base)
    cls = cafm.register(found.kind)(type("Declaring", (found.cls,), attributes | {"__module__": __name__}))
    with pytest.raises(cafm.UsageError, match=message):
        cafm.check(cls)


def test_list_describes_every_shipped_file(capsys):
    assert main(["list", "gin"]) == 0
    lines = dict(
        line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line.startswith("  ")
    )
    shipped = [*(ROOT / "gin").rglob("*.gin"), *(ROOT / "examples").glob("*.gin")]
    assert lines.keys() == {path.relative_to(ROOT).as_posix() for path in shipped}
    assert lines["gin/toy/fm.gin"] == "Flow matching on a toy distribution."
