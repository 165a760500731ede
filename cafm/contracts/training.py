from cafm.core.contracts.training import *  # noqa: F403
from cafm.core.generator import interpolate as interpolate
