"""The command-line options that describe an evaluation."""

import argparse
from typing import TYPE_CHECKING, Any

from cafm.cli.options import positive
from cafm.cli.options.model import component
from cafm.utils.errors import require, suggest

if TYPE_CHECKING:
    from cafm.evaluation import Evaluation

METRIC_OF_SCORE = {
    "fid": "Frechet",
    "fd_dinov2": "Frechet",
    "fd": "Frechet",
    "sfid": "SpatialFrechet",
    "unit_fd": "UnitFrechet",
    "is": "InceptionScore",
    "kid": "KernelDistance",
    "precision": "PrecisionRecall",
    "recall": "PrecisionRecall",
    "accuracy": "Accuracy",
}
EXTRACTOR_OF_DISTANCE = {"fid": "Inception", "fd_dinov2": "DINOv2"}


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `evaluation_of` reads."""
    parser.add_argument(
        "--reference",
        required=True,
        metavar="REF",
        help="real data: shards, digits, anything that `cafm pack` reads, or an .npz with mu and sigma",
    )
    parser.add_argument(
        "--conditions",
        metavar="DATA",
        help="draw samples for this data's classes, captions and fields (default for fields: the reference's)",
    )
    parser.add_argument(
        "--extractor",
        metavar="NAME[=WEIGHTS]",
        help="Inception (the default for images), DINOv2, Classifier, ZScores or Identity; e.g. Inception=weights.pth",
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(METRIC_OF_SCORE)}, or metric components; by default all that apply",
    )
    parser.add_argument(
        "--count", type=positive, metavar="N", help="samples that a model draws (default: 50000)"
    )


def evaluation_of(options: argparse.Namespace) -> "Evaluation":
    """Build the `Evaluation` that the options describe. A score such as `fid` also chooses its extractor."""
    from cafm.config.syntax import read_component
    from cafm.core.contracts.options import ExtractorOptions
    from cafm.core.registry import components, make

    names = [_normalized(name) for name in options.metrics or ()]
    known = [*METRIC_OF_SCORE, *components("metric")]
    for name in names:
        require(
            read_component(name)[0] in known,
            f"There is no metric {name}.{suggest(name, known)} "
            f"Give any of these, with spaces between: {' '.join(known)}",
        )
    distances = [name for name in names if name in EXTRACTOR_OF_DISTANCE]
    wanted = options.extractor or next(map(EXTRACTOR_OF_DISTANCE.get, distances), None)
    extractor = component("extractor", wanted) if wanted else None
    for name in distances:
        require(
            ExtractorOptions(extractor).distance == name,
            f"{name} needs the extractor {EXTRACTOR_OF_DISTANCE[name]}, not {wanted}. Score once with each.",
        )
    metrics = [component("metric", text) for text in dict.fromkeys(METRIC_OF_SCORE.get(n, n) for n in names)]
    given: dict[str, Any] = {"samples": options.count} if options.count else {}
    return make(
        "Evaluation",
        reference=options.reference,
        extractor=extractor,
        metrics=metrics or None,
        conditions=options.conditions,
        seed=options.seed,
        batch=options.batch,
        **given,
    )


def _normalized(name: str) -> str:
    """A score's name may be written in capitals or with hyphens, as in FD-DINOv2."""
    score = name.lower().replace("-", "_")
    return score if score in METRIC_OF_SCORE else name
