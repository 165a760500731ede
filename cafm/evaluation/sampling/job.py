"""Writes any number of samples to a folder: shared among ranks, in bounded memory, and resumable."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from cafm.core.contracts.data import AnyCondition, ArrayInfo, Condition
from cafm.core.contracts.options import ConditionerOptions
from cafm.evaluation.cache import digest
from cafm.evaluation.conditions import LazyConditions
from cafm.evaluation.identity import DECODER_WEIGHTS, has_digest, model_digest, parts_of, protocol_of
from cafm.evaluation.sampling.record import GRID, NAME, Format, SamplingRecord
from cafm.evaluation.sampling.stores import ArchiveStore, ImageStore, Store
from cafm.evaluation.sampling.table import TableStore, table_columns
from cafm.models.conditions import without_fields
from cafm.models.model import Model
from cafm.parallel.lock import exclusive
from cafm.parallel.share import Share, progress
from cafm.parallel.world import World
from cafm.utils.errors import require
from cafm.utils.files import remove_partial_files, replacing, write_text
from cafm.utils.pictures import grid

PROMPTS = "prompts.jsonl"
GRID_SAMPLES = 100  # shown of a larger job
MAX_GRID_SAMPLES = 4096
PLOTTED_ROWS = 2000  # of a table

log = logging.getLogger(__name__)


def write_samples(
    model: Model,
    folder: Path,
    conditions: Sequence[AnyCondition],
    world: World,
    format: Format | None = None,
    seed: int = 0,
    batch: int | None = None,
) -> Path:
    """Draw a sample for each condition, and return the path of the result.

    Repeating a call draws only the samples that the folder lacks.
    """
    images, arrays, count = model.draws_images, model.arrays, len(conditions)
    format = format or ("png" if images else "csv" if arrays and arrays.columns else "npz")
    rows = arrays is not None and len(model.sample_shape) == 1
    require(rows or format != "csv", "This model's samples are no rows of a table. Leave --format out.")
    require(images or format in ("npz", "csv"), "This model's samples are not images. Use --format npz.")
    require(
        format != "grid" or count <= MAX_GRID_SAMPLES,
        f"A grid holds at most {MAX_GRID_SAMPLES:,} samples. Use --format png or --format npz.",
    )
    if isinstance(conditions, LazyConditions):
        usual, content = conditions.usual, conditions.digest
    else:
        require(not model.fields, "Give the fields of a job's samples as `LazyConditions`.")
        usual, content = list(map(without_fields, conditions)), None
    labels = model.conditioner.parse(usual).get("label", None) if model.conditioner.classes else None
    record = SamplingRecord(
        model=model_digest(model),
        format=format,
        count=count,
        seed=seed,
        protocol=protocol_of(model) | _chosen_labels(model, usual, content, seed),
        conditions=content or (digest(*usual) if labels is None else digest(labels)),
        labels=None if labels is None else labels.tolist(),
        class_names=list(ConditionerOptions(model.conditioner).class_names),
        parts=parts_of(model),
        arrays=list(table_columns(arrays, *model.sample_shape) if format == "csv" else arrays.columns)
        if arrays
        else None,
        label_column=arrays.label_column if arrays else None,
    )
    store = ImageStore(folder, record) if format == "png" else ArchiveStore(folder, record)
    if arrays and format == "csv":
        numbers = [name for name, field in model.fields.items() if not field["shape"]]
        store = TableStore(folder, record, arrays, conditions, numbers)
    world.on_first(lambda: _require_ours(folder))
    with exclusive(folder, world):
        missing = world.on_first(lambda: _resume(store, model))
        if missing is not None:
            world.together(lambda: _draw(model, conditions, missing, store, batch or model.batch, images))
            world.on_first(lambda: _finish(store, images, arrays, usual))
    return store.result


def _chosen_labels(
    model: Model, conditions: Sequence[Condition], content: str | None, seed: int
) -> dict[str, str]:
    """Mark conditions that the user chose, so that their scores do not pass for the protocol's."""
    if content:
        return {"labels": f"chosen {content[:12]}"}
    usual = model.sampling.conditions(model.conditioner, len(conditions), seed, model.arrays)
    return {} if list(conditions) == usual else {"labels": f"chosen {digest(*conditions)[:12]}"}


def _require_ours(folder: Path) -> None:
    require(
        SamplingRecord.read(folder) or not any(folder.glob("[!.]*")),
        f"{folder} is not empty, and holds no {NAME}. Choose another --out.",
    )


def _resume(store: Store, model: Model) -> list[int] | None:
    """Check what the folder holds. Return the indices still to be drawn, or None if the job is complete."""
    folder, record = store.folder, store.record
    remove_partial_files(folder)
    # A job that failed before its first sample leaves only its record, which another job may replace.
    earlier = SamplingRecord.read(folder)
    if earlier and any(path.name != NAME and path.is_file() for path in folder.rglob("[!.]*")):
        changed = _differences(earlier, record, model)
        require(
            not changed, f"{folder} holds samples that differ in: {', '.join(changed)}. Choose another --out."
        )
        store.discard_damaged()
        if earlier.finished and store.complete():
            store.clean_up()
            log.info("%s is already complete.", folder)
            return None
    missing = store.missing()
    require(
        not (missing and store.result.is_file()),
        f"{store.result} is not from this job, which would replace it. Move it away, or choose another --out.",
    )
    record.write(folder)
    if len(missing) < record.count:
        log.info("Resuming: %d of %d samples are there.", record.count - len(missing), record.count)
    return missing


def _differences(earlier: SamplingRecord, record: SamplingRecord, model: Model) -> list[str]:
    """The settings in which two jobs differ. What an older version did not record is ignored."""
    old, new = (asdict(r) | r.protocol | r.parts for r in (earlier, record))
    ignored = {"finished", "parts"}
    # The decoder is compared by its weights if both record them, and otherwise by its name.
    ignored.add("decoder" if DECODER_WEIGHTS in old and DECODER_WEIGHTS in new else DECODER_WEIGHTS)
    if not earlier.parts:
        ignored |= record.parts.keys()
    if earlier.model != record.model and has_digest(model, earlier.model):
        ignored.add("model")
    return [key for key in new if key not in ignored and old.get(key) != new[key]]


def _draw(
    model: Model,
    conditions: Sequence[AnyCondition],
    missing: list[int],
    store: Store,
    batch: int,
    images: bool,
) -> None:
    if not missing:
        return
    share = Share.of(len(missing), batch)
    with progress("sampling", len(conditions), len(conditions) - len(missing)) as bar:
        for span in filter(None, share.spans()):
            indices = missing[span.start : span.stop]
            x = model.sample_batch([conditions[i] for i in indices], indices, store.record.seed)
            require(
                x.isfinite().all(),
                f"Samples {indices[0]} to {indices[-1]} are not all finite. "
                "The weights have diverged, or the guidance is too strong.",
            )
            store.add(
                indices, (model.sampling.to_bytes(x) if images else x if model.arrays else x.float()).cpu()
            )
            bar.update(min(len(span) * share.ranks, len(conditions) - bar.n))


def _finish(store: Store, images: bool, arrays: ArrayInfo | None, conditions: Sequence[Condition]) -> None:
    """Write the grid, the list of prompts and the result, and then record the job as finished."""
    folder, record, lacking = store.folder, store.record, store.missing()
    require(not lacking, f"{folder} lacks {len(lacking)} samples. All ranks must write to one shared folder.")
    # An existing grid or list of prompts stays: it is either this job's or the user's.
    if images and not (folder / GRID).exists():
        shown, columns = _grid_layout(record)
        with replacing(folder / GRID) as partial:
            grid(store.read(shown), columns).save(partial)
    if arrays and not (folder / GRID).exists():
        from cafm.evaluation.array_plots import SHOWN, plot_arrays  # matplotlib is slow to import

        rows = PLOTTED_ROWS if store.read([0]).ndim == 2 and arrays.axis == 0 else SHOWN
        with replacing(folder / GRID) as partial:
            plot_arrays({"generated": store.read(range(min(rows, record.count))).numpy()}, arrays).save(
                partial
            )
    prompted = record.labels is None and all(isinstance(condition, str) for condition in conditions)
    if prompted and not (folder / PROMPTS).exists():
        lines = (json.dumps({"index": i, "prompt": text}) for i, text in enumerate(conditions))
        write_text(folder / PROMPTS, "".join(f"{line}\n" for line in lines))
    store.finish()
    replace(record, finished=True).write(folder)
    store.clean_up()


def _grid_layout(record: SamplingRecord) -> tuple[range, int | None]:
    """Which samples the grid shows, and in how many columns: one for each class, where a few take turns."""
    count = record.count if record.format == "grid" else min(record.count, GRID_SAMPLES)
    labels = record.labels or []
    classes = len(set(labels))
    if 3 < classes <= 20 and labels[classes:] == labels[:-classes]:
        return range(count), classes
    stride = record.count // count if labels == sorted(labels) else 1
    return range(0, count * stride, stride), None
