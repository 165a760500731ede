"""A random base, and the settings of a short run with adapters on it."""

from cafm.core.state_dicts import tensors_of
from cafm.models.files import card_of, write_model
from tests.helpers import ON_DIGITS, SHORT, SHORT_CAFM, randomized, trainer_for

CAFM, FM = "gin/small/cafm.gin", "gin/small/fm.gin"
QUICK = ["STEPS=6", "REFERENCE=None", "generator/Optimizer.rate=0.01", "Run.ema=0.5"]


def write_base(path, network="SiT", seed=0):
    model = trainer_for(FM, *SHORT, *ON_DIGITS[network]).model
    write_model(path, tensors_of(randomized(model.generator.network, seed)), card_of(model))
    return path


def settings(base, *more, network="SiT"):
    return [*SHORT_CAFM, *QUICK, *ON_DIGITS[network], f"INIT={base}", "LORA=2", *more]
