"""The optional attributes of each kind of component, with their defaults.

A component sets one as a class attribute, an instance attribute or a method. The machinery reads them through
these classes only, as in `NetworkOptions(network).prediction`. `cafm.check` tests them against the annotations.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cafm.core.contracts.data import ArrayInfo, Field
from cafm.core.contracts.flow import Prediction

Method = Callable[..., Any] | None


class ComponentOptions:
    """Optional attributes of any component. Each one lists parameters of its constructor.

    adjustable: those that may change when a run resumes.
    inherited: those that a run takes from the codec or the conditioner of its INIT.
    inferred: those that the component works out when they are None. It keeps them as attributes of these names.
        A run that continues keeps their values, unless they are also adjustable.
    locations: those that say where weights or data lie. They may change as long as the content does not.
    incidental: those that do not affect what a stored model computes.
    added: a mapping from each new parameter to the value that gives the old behaviour. Older runs resume with it.
    """

    adjustable: Sequence[str] = ()
    inherited: Sequence[str] = ()
    inferred: Sequence[str] = ()
    locations: Sequence[str] = ()
    incidental: Sequence[str] = ()
    added: Mapping[str, Any] = {}

    def __init__(self, component: Any) -> None:
        """Read the options of `component`, which is an instance or a class."""
        self._component = component

    def __getattribute__(self, name: str) -> Any:
        default = object.__getattribute__(self, name)
        return default if name.startswith("_") else getattr(self._component, name, default)


class StateOptions(ComponentOptions):
    """Optional attributes of any component that takes part in training.

    observe(step, player, statistics): called after each step with its logged numbers, which are floats and
        the same on every rank.
    state_dict(), load_state_dict(state): give and restore what checkpoints save of it. The state may nest
        dictionaries, lists, tuples, numbers, text, tensors and arrays.
    per_rank: whether its state belongs to one rank's data, and so starts afresh on another number of ranks.
    state_bytes(batch, micro_batches): the most bytes that its state holds on a device, for `cafm check`. `batch`
        has the shapes of a micro-batch, of which a device takes `micro_batches` in each step.
    """

    observe: Method = None
    state_dict: Method = None
    load_state_dict: Method = None
    per_rank: bool = False
    state_bytes: Method = None


class InterpolantOptions(ComponentOptions):
    """Optional attributes of an interpolant.

    stop: the time at which samplers end, for a path whose velocity is infinite at t = 0.
    """

    stop: float = 0.0


class TimeSamplerOptions(ComponentOptions):
    """Optional attributes of a time sampler.

    steps: the number of equal jumps that it trains, which the sampler must then take too.
    """

    steps: int | None = None


class NetworkOptions(ComponentOptions):
    """Optional attributes of a network.

    prediction: what a generator's output is: "velocity", "data", "noise", or a diffusion model's "v".
    floor: the least σ by which a prediction of the data is divided.
    timed: False if it ignores t, so that it can only learn a single jump.
    any_size: whether one set of weights serves images of every height and width.
    patch: with `any_size`, the number that must divide both.
    readout: prefixes of the names of its output layer's tensors. D never copies these from G.
    target_tensors: prefixes of the tensors that only `target_time` adds, which INIT may lack.
    label_table: the tensor with a row for each class, and a last for "no class".
    set_by_size: the parameters that its parameter `size` fills in.
    initialize(name, tensor): fills one entry of the state dict. The network is then built on the meta device.
    repeated(): lists its blocks, the modules that are checkpointed, compiled, sharded and given adapters.
    use_path(interpolant): called once it is built, with the run's interpolant.
    fit(x): called before a fresh discriminator trains, with the same clean samples (N, ...) on every rank.
    example_condition(count): a condition for `cafm.check`, if it takes no class labels.
    takes_guidance: whether it is guidance-distilled. It then samples in one pass, with condition["guidance"] (B,).
    rescale_guided(guided, conditional): corrects a guided velocity, given the conditional one.
    """

    prediction: Prediction = "velocity"
    floor: float = 0.0
    timed: bool = True
    any_size: bool = False
    patch: Any = None
    readout: tuple[str, ...] = ()
    target_tensors: tuple[str, ...] = ()
    label_table: str | None = None
    set_by_size: Sequence[str] = ()
    initialize: Method = None
    repeated: Method = None
    use_path: Method = None
    fit: Method = None
    example_condition: Method = None
    takes_guidance: bool = False
    rescale_guided: Method = None


class ObjectiveOptions(ComponentOptions):
    """Optional attributes of an objective.

    discrete: whether it trains jumps, and so needs a target time for each sample.
    needs_batch(player): whether that player's next step needs data. If not, it gets None, and nothing is encoded.
    """

    discrete: bool = False
    needs_batch: Method = None


class ScheduleOptions(ComponentOptions):
    """Optional attributes of a schedule.

    updates(steps): returns each player's number of updates. Without it, those of a very long run are estimated.
    warmup: the number of steps before G's turns begin. A run of exactly that length is allowed.
    """

    updates: Method = None
    warmup: int = 0


class RegularizerOptions(ComponentOptions):
    """Optional attributes of a regularizer.

    models(build): returns frozen models by name, which it then finds in `Contest.models`.
    """

    models: Method = None


class OptimizerOptions(ComponentOptions):
    """Optional attributes of an optimizer.

    state_size(parameter, betas): how many numbers it keeps for a parameter. `cafm check` otherwise assumes two
        for each weight.
    watches_output: whether G's steps should also measure the statistic "output_change", for its `observe`.
    limit_rate(rate): returns the rate of the next step, given that of `Optimizer.rate`.
    """

    state_size: Method = None
    watches_output: bool = False
    limit_rate: Method = None


class SourceOptions(ComponentOptions):
    """Optional attributes of a source.

    name: what messages call it.
    """

    name: str | None = None


class EncoderOptions(ComponentOptions):
    """Optional attributes of both codecs and conditioners.

    signature(): the JSON values in which packed shards and a run must agree; by default, all arguments. A
        conditioner with one may find its stored work in the fields "features" (B, L, width) and "tokens" (B,).
    weights_name: the folder or Hub name of its pretrained network.
    """

    signature: Method = None
    weights_name: str | None = None


class CodecOptions(EncoderOptions):
    """Optional attributes of a codec.

    adopt(signature): takes `inferred` values from the signature of packed shards.
    compress_and_encode(x): a shortcut for samples that are not stored compressed.
    bounds: the values of black and white, if its space is that of the pixels themselves.
    flip: whether `compress` also stores mirror images.
    with_decoder(name): the same codec, decoding with another autoencoder.
    stride: the pixels along one side of a latent, if it decodes latents of any height and width.
    digest: identifies its weights in samples and scores.
    arrays: an `ArrayInfo`, if decoded samples are numbers in their own units and no images.
    fit(arrays): called first, with the `ArrayInfo` of the run's data.
    for_arrays: the name of the codec that takes its place for data that is no images.
    """

    adopt: Method = None
    compress_and_encode: Method = None
    bounds: tuple[float, float] | None = None
    flip: bool = True
    with_decoder: Method = None
    stride: int | None = None
    arrays: ArrayInfo | None = None
    fit: Method = None
    for_arrays: str | None = None
    digest: str | None = None


class ConditionerOptions(EncoderOptions):
    """Optional attributes of a conditioner.

    class_names: the names of its classes.
    drawn_classes: the classes that are sampled unless the user asks for others; by default, all.
    fields: the `fields` that its constructor received, if it uses them.
    takes_prompts: whether text is a prompt, and not the name of a class.
    placeholder(count): its largest condition, made without any weights, for estimates of memory.
    padded(condition): the condition in one of few shapes, for compiled training.
    offload(): frees the device of its networks. It is called before each batch of samples is drawn.
    """

    class_names: Sequence[str] = ()
    drawn_classes: Sequence[int] | None = None
    fields: Mapping[str, Field] = {}
    takes_prompts: bool | None = None
    placeholder: Method = None
    padded: Method = None
    offload: Method = None


class SamplerOptions(ComponentOptions):
    """Optional attributes of a sampler.

    discrete: whether it takes jumps, and tells the field where each one ends.
    steps: its number of steps.
    shift: how it bends the grid of times, which exports pass on.
    shift_at(shape): the same, where it depends on the shape of a sample.
    """

    discrete: bool = False
    steps: int | None = None
    shift: float = 1.0
    shift_at: Method = None


class ExtractorOptions(ComponentOptions):
    """Optional attributes of an extractor.

    distance: what the Fréchet distance is called in its space.
    metrics: the names of its default metrics.
    fit(reference): called first, with the real samples.
    digest: identifies its weights. Without it, features are not cached.
    """

    distance: str = "fd"
    metrics: Sequence[str] = ("Frechet", "PrecisionRecall", "KernelDistance")
    fit: Method = None
    digest: str | None = None


class MetricOptions(ComponentOptions):
    """Optional attributes of a metric.

    needs, needs_reference: the fields of `Features` that it reads, of the samples and of the reference.
    higher_is_better: which way its numbers rank models.
    """

    needs: Sequence[str] = ()
    needs_reference: Sequence[str] = ()
    higher_is_better: bool = False


class FamilyOptions(ComponentOptions):
    """What a family can do. It needs at least one of `read`, `describe` and `export`.

    read(checkpoint): returns a `StoredModel`, or None if the file is not this family's. Families of your own
        are asked before cafm's, and a subclass before its base.
    verify(model, interpolant, remedy, **network_arguments): refuses a model whose file does not state its path,
        and which does not behave as one on the interpolant of that name.
    pipeline: the class of the diffusers pipelines that it reads.
    describe(pipeline): returns the card of such a `Pipeline`.
    subfolder: where such a pipeline keeps the network.
    rename(name): returns the network's name for one of the tensors there.
    narrow: whether commands that only sample may keep its blocks' weights in the 16 bits of their file.
    format: its name for `cafm export --format`.
    export(model): returns a `FileExport` or a `PipelineExport`.
    protocols: by name, the `SamplingProtocol`s that it adds to `Sampling.protocol`.
    """

    read: Method = None
    verify: Method = None
    pipeline: str | None = None
    describe: Method = None
    subfolder: str = "transformer"
    rename: Method = None
    narrow: bool = False
    format: str | None = None
    export: Method = None
    protocols: Mapping[str, Any] = {}


OPTIONS: dict[str, type[ComponentOptions]] = {
    "interpolant": InterpolantOptions,
    "time_sampler": TimeSamplerOptions,
    "network": NetworkOptions,
    "objective": ObjectiveOptions,
    "schedule": ScheduleOptions,
    "regularizer": RegularizerOptions,
    "optimizer": OptimizerOptions,
    "source": SourceOptions,
    "codec": CodecOptions,
    "conditioner": ConditionerOptions,
    "sampler": SamplerOptions,
    "extractor": ExtractorOptions,
    "metric": MetricOptions,
    "family": FamilyOptions,
}
