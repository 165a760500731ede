"""Checks of what comes before the networks and after them: sources, codecs, conditioners, and scoring."""

import json
from contextlib import closing
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from cafm.checks.expect import expect, expect_repeatable, expect_tensor, relative_error, under_one_seed
from cafm.checks.options import check_options
from cafm.core.contracts.data import Cursor
from cafm.core.contracts.evaluation import Features
from cafm.core.contracts.options import CodecOptions, ConditionerOptions, ExtractorOptions
from cafm.core.registry import Component
from cafm.evaluation.frechet import moments_of
from cafm.evaluation.stored import open_samples
from cafm.models.conditions import blank_examples, raw_fields

BATCH = 4


def check_source(source: Any) -> None:
    """Check a source's fields, and that it repeats, resumes and divides its batches among ranks."""

    def first_of(cursor: Cursor) -> Tensor:
        with closing(source.batches(cursor)) as batches:
            return next(batches)["x"]

    with closing(source.batches(Cursor(0, BATCH))) as batches:
        first, state, second = next(batches), json.loads(json.dumps(batches.state())), next(batches)
    expect(
        isinstance(first, TensorDict) and len(first) == BATCH,
        f"it must yield TensorDicts of {BATCH} samples.",
    )
    if not source.info.codec:
        expect_tensor(first["x"], (BATCH, *source.info.shape), 'the field "x"')
    if classes := source.info.classes:
        expect_tensor(first.get("label"), (BATCH,), 'the field "label"')
        expect(set(first["label"].tolist()) <= set(range(classes)), f"labels must lie below {classes}.")
    expect(first_of(Cursor(0, BATCH)).equal(first["x"]), "one seed must give one order.")
    resumed = first_of(Cursor(0, BATCH, step=1, saved=[state]))
    expect(resumed.equal(second["x"]), "resuming at step 1 must give the second batch.")
    halves = [first_of(Cursor(0, BATCH, rank=rank, ranks=2)) for rank in range(2)]
    expect(
        len(halves[0]) == BATCH // 2 and not torch.equal(*halves),
        "each rank must get its own slice of a batch.",
    )


def check_codec(codec: Any) -> None:
    """Check a codec's shapes and types, and that its steps are repeatable."""
    images = _images()
    compressed = codec.compress(images)
    expect(
        compressed.equal(codec.compress(images)), "compress() must be deterministic, since shards store it."
    )
    encoded = codec.encode(compressed)
    expect_tensor(encoded, (BATCH, *codec.shape(tuple(images.shape[1:]))), "the result of encode()")
    expect(encoded.dtype == torch.float32, f"encode() must give float32, not {encoded.dtype}.")
    expect_repeatable(lambda: codec.encode(compressed), "its encodings")
    expect_tensor(codec.decode(encoded), images.shape, "the result of decode()")
    options = CodecOptions(codec)
    if shortcut := options.compress_and_encode:
        direct, in_steps = under_one_seed(lambda: shortcut(images), lambda: codec.encode(compressed))
        expect(relative_error(direct, in_steps) < 1e-4, "compress_and_encode() must equal its two steps.")
    json.dumps(options.signature and options.signature())


def check_conditioner(conditioner: Any, **arguments: Any) -> None:
    """Check that a conditioner handles its own examples, and gives all dropped samples one condition."""
    if isinstance(conditioner, Component):
        context = {"classes": 3} if "classes" in conditioner.parameters else {}
        conditioner = conditioner.build(**context | arguments)
    expect(
        isinstance(getattr(conditioner, "classes", None), int),
        "it needs a whole number `classes`, perhaps 0.",
    )
    check_options(conditioner, "conditioner")
    examples = conditioner.examples(BATCH)
    expect(len(examples) == BATCH, f"examples({BATCH}) must give {BATCH} conditions.")
    for drop in (False, True):
        condition = conditioner(
            raw_fields(conditioner, blank_examples(conditioner, BATCH)), torch.full((BATCH,), drop)
        )
        expect(
            isinstance(condition, TensorDict) and len(condition) == BATCH,
            f"it must give a TensorDict of {BATCH}.",
        )
    for name, value in condition.items():
        expect(isinstance(value, Tensor), f"{name} must be a tensor.")
        expect(
            relative_error(value, value[:1].expand_as(value)) < 1e-4,
            "dropped samples must all get one empty condition.",
        )
    options = ConditionerOptions(conditioner)
    for name, argument in (("placeholder", BATCH), ("padded", condition)):
        if method := getattr(options, name):
            other = method(argument)
            is_alike = len(other) == BATCH and set(other.keys()) == set(condition.keys())
            expect(is_alike, f"{name}() must give a condition with the usual fields.")
    json.dumps(options.signature and options.signature())


def check_extractor(extractor: Any) -> None:
    """Check that an extractor gives a vector for each sample, whatever else is in the batch."""
    images = _images()
    if fit := ExtractorOptions(extractor).fit:
        fit(open_samples("digits-test", None, None, 1000))
        images = images[:, :1, :14, :14]
    with torch.no_grad():
        vectors, alone = extractor(images)["vectors"], extractor(images[:1])["vectors"]
    expect_tensor(vectors, (BATCH, vectors.shape[-1]), '"vectors"')
    expect(
        relative_error(alone, vectors[:1]) < 1e-3, "a sample's features depend on the others in its batch."
    )


def check_metric(metric: Any) -> None:
    """Check that a metric gives finite numbers on random features."""

    def features() -> Features:
        vectors, labels = torch.randn(50, 4), torch.randint(4, (50,))
        moments = moments_of(vectors.double())
        return Features(50, moments, moments, vectors, vectors, vectors.argmax(1), labels)

    scores = metric(features(), features())
    expect(isinstance(scores, dict) and scores, "it must return a dictionary of named numbers.")
    for name, value in scores.items():
        expect_tensor(torch.as_tensor(value), (), name)


def _images() -> Tensor:
    return torch.randint(256, (BATCH, 3, 32, 32), dtype=torch.uint8)
