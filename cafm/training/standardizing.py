"""Chooses the codec of data that is no images, in place of the default one."""

import logging

import gin

from cafm.config.config import Config
from cafm.core.contracts.options import CodecOptions
from cafm.core.stored import StoredModel
from cafm.training.data import Data
from cafm.utils.errors import require

USUAL_SPREAD = 10  # values that are this many times larger or smaller than the noise cannot be learnt

log = logging.getLogger(__name__)


def standardize(data: Data, start: StoredModel | None, resumed: Config | None) -> None:
    """Give arrays the codec that the run's own names as `for_arrays`. Call it while the configuration is applied.

    Trained weights keep the space that they know. Shards that were packed without statistics keep their values
    too, unless those are far from the noise's scale.
    """
    name = CodecOptions(data.codec).for_arrays
    if not (name and data.info.floats) or data.info.latents:
        return
    wanted = bool(data.info.arrays) or _is_unscaled(data)
    if resumed:
        wanted = any(key.name == name for key in resumed.bindings)
    elif start and (codec := start.stated("codec")):
        wanted = codec["component"] == name
    if wanted:
        require(not CodecOptions(data.codec).flip, "DATA holds no images, so it cannot be mirrored.")
        data.use_codec(gin.get_configurable(name)())
    elif _is_unscaled(data):
        log.warning(
            "DATA's values are far larger or smaller than the noise, and these weights were trained on them as "
            "they are. Their samples will probably be poor. A new run without INIT standardises the data."
        )


def _is_unscaled(data: Data) -> bool:
    arrays = data.statistics
    largest = max(abs(mean) + std for mean, std in zip(arrays.mean, arrays.std, strict=True))
    faint = max(arrays.std) < 1 / USUAL_SPREAD and not data.has_images  # images may just be dark
    return largest > USUAL_SPREAD or faint
