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
NARROWEST = 100  # a part of the data may vary this many times less than all of it; other units do more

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


def statistics_misfit(config: Config, data: Data) -> str:
    """Describe a channel that the statistics of trained weights leave far from the noise's scale, or return ""."""
    ours, theirs, name = data.arrays, data.info.arrays, spec_of(data.codec).name
    if not (ours and theirs) or config.is_explicit(Key("", name, "mean")):
        return ""
    if (ours.mean, ours.std) == ((0,), (1,)):  # the values as they are
        return ""
    known = list(zip(ours.mean, ours.std, strict=True))
    same_channels = (ours.axis, len(ours.std)) == (theirs.axis, len(theirs.std))
    for channel, (mean, std) in enumerate(zip(theirs.mean, theirs.std, strict=True)):
        candidates = [known[channel]] if same_channels else known
        if not any(_fits(mean, std, *candidate) for candidate in candidates):
            what = f"the column {theirs.columns[channel]!r}" if theirs.columns else f"channel {channel}"
            trained_mean, trained_std = candidates[0]
            return (
                f"In DATA, {what} is {mean:.4g} ± {std:.4g}, but the weights were trained on {trained_mean:.4g} ± "
                f"{trained_std:.4g}, and cannot learn values so unlike these. Check the units. To use DATA's "
                f"statistics, start from INIT with --set {name}.mean=None --set {name}.std=None."
            )
    return ""


def _fits(mean: float, std: float, trained_mean: float, trained_std: float) -> bool:
    too_far = abs(mean - trained_mean) + std > USUAL_SPREAD * trained_std
    too_narrow = 0 < std < trained_std / NARROWEST
    return not trained_std or not (too_far or too_narrow)


def _is_unscaled(data: Data) -> bool:
    arrays = data.statistics
    largest = max(abs(mean) + std for mean, std in zip(arrays.mean, arrays.std, strict=True))
    faint = max(arrays.std) < 1 / USUAL_SPREAD and not data.has_images  # images may just be dark
    return largest > USUAL_SPREAD or faint
