"""Chooses the codec of data that is no images, in place of the default one, and checks its statistics."""

import logging

import gin

from cafm.config.config import Config
from cafm.config.syntax import Key
from cafm.core.contracts.options import CodecOptions
from cafm.core.registry import spec_of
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


def check_statistics(config: Config, data: Data, is_new: bool) -> None:
    """Refuse data that the statistics of INIT leave far from the noise's scale. A run that continues only warns."""
    ours, theirs, name = data.arrays, data.info.arrays, spec_of(data.codec).name
    if not (ours and theirs) or config.is_explicit(Key("", name, "mean")):
        return
    as_they_are = (ours.mean, ours.std) == ((0,), (1,))
    if as_they_are or (ours.axis, len(ours.std)) != (theirs.axis, len(theirs.std)):
        return
    reach = [
        (abs(theirs.mean[channel] - ours.mean[channel]) + theirs.std[channel]) / std if std else 0
        for channel, std in enumerate(ours.std)
    ]
    if max(reach) <= USUAL_SPREAD:
        return
    worst = reach.index(max(reach))
    what = f"the column {ours.columns[worst]!r}" if ours.columns else f"channel {worst}"
    message = (
        f"In DATA, {what} is {theirs.mean[worst]:.4g} ± {theirs.std[worst]:.4g}, but the weights were trained on "
        f"{ours.mean[worst]:.4g} ± {ours.std[worst]:.4g}, and cannot learn values so far from these. Check the units. "
        f"To use DATA's statistics, start from INIT with --set {name}.mean=None --set {name}.std=None."
    )
    require(not is_new, message)
    log.warning(message)


def _is_unscaled(data: Data) -> bool:
    arrays = data.statistics
    largest = max(abs(mean) + std for mean, std in zip(arrays.mean, arrays.std, strict=True))
    faint = max(arrays.std) < 1 / USUAL_SPREAD and not data.has_images  # images may just be dark
    return largest > USUAL_SPREAD or faint
