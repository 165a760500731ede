"""Reading and exporting a diffusers pipeline, given its family's conventions."""

import inspect
import json
import math
from pathlib import Path
from typing import Any, get_args

import cafm
from cafm.components.pipelines.network import PREFIX
from cafm.components.pipelines.schedule import NoiseSchedule
from cafm.components.pipelines.scheduler import FLOW_EULER, Kind, Scheduler
from cafm.core.contracts.family import Pipeline, PipelineExport
from cafm.core.contracts.options import SamplerOptions
from cafm.core.registry import find, spec_for
from cafm.core.stored import Card, StoredModel, make_card
from cafm.models.pipelines import INDEX, loading_call
from cafm.utils.errors import import_extra, require

SCHEDULER = "scheduler/scheduler_config.json"
SCHEDULE = inspect.signature(NoiseSchedule).parameters  # the entries of that file that make the path
PREDICTIONS = {"epsilon": "noise", "sample": "data", "v_prediction": "v"}  # diffusers' names, and ours


class DiffusersFamily:
    """The base of the families whose networks are diffusers' own. As it stands, it serves models of pixels."""

    network: str
    pipeline: str
    subfolder = "transformer"
    format = "diffusers"
    narrow = True

    is_flow = True  # or else a diffusion model, whose network takes `prediction` and `levels`
    steps = 50  # the pipeline's default
    even_times = False  # whether the pipeline passes its scheduler the times 1, 1 − 1/steps, … to shift

    def describe(self, pipeline: Pipeline) -> Card:
        """Return the pipeline's card."""
        config, scheduler = self._network_config(pipeline), pipeline.config(SCHEDULER)
        sampler = self._sampler(
            self.scheduler_kind(scheduler), _scheduler_options(scheduler), pipeline.location
        )
        arguments, interpolant = self.arguments(pipeline), cafm.make("Linear")
        if not self.is_flow:
            interpolant = cafm.make("NoiseSchedule", **{k: v for k, v in scheduler.items() if k in SCHEDULE})
            prediction = PREDICTIONS[scheduler.get("prediction_type", "epsilon")]
            arguments |= {"prediction": prediction, "levels": interpolant.levels}
        shape, codec, conditioner = self.space(pipeline, config)
        return make_card(
            shape,
            network=spec_for(self.network, shape=shape, config=config, **arguments),
            interpolant=interpolant,
            codec=codec,
            conditioner=conditioner,
            sampling=cafm.make("Sampling", sampler=sampler, gpu_precision="bf16" if self.is_flow else "tf32"),
        )

    def rename(self, name: str) -> str:
        """Return our name for a tensor of the pipeline's network."""
        return PREFIX + name

    def scheduler_kind(self, config: dict[str, Any]) -> str:
        """Return the class of the scheduler that samples the pipeline."""
        return config["_class_name"]

    def unsupported(self, pipeline: Pipeline, config: dict[str, Any]) -> dict[str, Any]:
        """Map the reasons for which cafm would compute this pipeline wrongly to whether they hold."""
        return {}

    def arguments(self, pipeline: Pipeline) -> dict[str, Any]:
        """Return any further arguments of the network."""
        return {}

    def space(self, pipeline: Pipeline, config: dict[str, Any]) -> tuple[tuple[int, ...], Any, Any]:
        """Return the default shape of a sample, the codec and the conditioner."""
        size = config["sample_size"]
        sides = (size, size) if isinstance(size, int) else size
        return (config["in_channels"], *sides), cafm.make("Pixels"), cafm.make("Unconditional")

    def export(self, model: StoredModel) -> PipelineExport:
        """Describe the whole pipeline, with the model's weights and its scheduler."""
        network: Any = model.meta_network()
        sampling = model.build("sampling")
        obstacles = {
            "it was trained to jump in a few steps": SamplerOptions(sampling.sampler).discrete,
            "its noise is scaled": model.noise_scale != 1,
            **other_part(model, "interpolant", "Linear" if self.is_flow else "NoiseSchedule"),
        }
        model.refuse_export(self.pipeline, obstacles)
        index, copies = self.other_parts(model)
        sampler, remark = sampling.sampler, ""
        if not isinstance(sampler, Scheduler):
            remark = f"\nIts scheduler stands in for the run's sampler, {type(sampler).__name__}."
            options = SamplerOptions(sampler)
            like = {"kind": FLOW_EULER, "shift": options.shift} if self.is_flow else {"kind": "DDIMScheduler"}
            config = {} if self.is_flow else {"clip_sample": False}
            sampler = cafm.make("Scheduler", config=config, steps=options.steps or self.steps, **like)
        theirs = {ours: name for name, ours in PREDICTIONS.items()}
        changes = {} if self.is_flow else {"prediction_type": theirs[network.prediction]}
        scheduler = sampler.build(model.build("interpolant"), **changes)
        index |= {
            "_diffusers_version": import_extra("diffusers", "latents").__version__,
            "scheduler": ["diffusers", sampler.kind],
            self.subfolder: ["diffusers", network.architecture],
        }
        configs = {
            f"{self.subfolder}/config.json": json.loads(network.model.to_json_string()) | self.resized(model),
            SCHEDULER: json.loads(scheduler.to_json_string()) | {"_class_name": sampler.kind},
            INDEX: index,
        }
        call = {"num_inference_steps": sampler.steps, **self.call_options(model, network)}
        written = ", ".join(f"{name}={value!r}" for name, value in call.items())
        return PipelineExport(
            copies,
            configs,
            lambda out: f"Use {loading_call(index['_class_name'], out, copies.values())}({written}){remark}",
            {name.removeprefix(PREFIX): tensor for name, tensor in model.tensors.items()},
        )

    def other_parts(self, model: StoredModel) -> tuple[dict[str, Any], dict[str, Path]]:
        """Return an export's index without the network and the scheduler, and the folders to copy."""
        parts = other_part(model, "codec", "Pixels") | other_part(model, "conditioner", "Unconditional")
        model.refuse_export(self.pipeline, parts)
        return {"_class_name": self.pipeline}, {}

    def resized(self, model: StoredModel) -> dict[str, Any]:
        """Return the entries of the network's exported configuration that follow the run's size."""
        return {}

    def call_options(self, model: StoredModel, network: Any) -> dict[str, Any]:
        """Return the arguments with which the exported pipeline draws what `cafm sample` draws."""
        return {}

    def _network_config(self, pipeline: Pipeline) -> dict[str, Any]:
        """Read the network's configuration, with the defaults that an older file lacks."""
        given, network = pipeline.config(f"{self.subfolder}/config.json"), find(self.network).cls
        architecture = getattr(import_extra("diffusers", network.extra), network.architecture)  # type: ignore[attr-defined]
        defaults = {name: p.default for name, p in inspect.signature(architecture).parameters.items()}
        config = json.loads(json.dumps({name: given.get(name, value) for name, value in defaults.items()}))
        reasons = {
            f"its {self.subfolder} is a {given['_class_name']}": given["_class_name"]
            != architecture.__name__,
            "its weights are quantized": given.get("quantization_config"),
            **self.unsupported(pipeline, config),
        }
        held = " and ".join(reason for reason, holds in reasons.items() if holds)
        require(not held, f"cafm cannot run the {self.pipeline} in {pipeline.location}: {held}.")
        return config

    def _sampler(self, kind: str, config: dict[str, Any], location: str) -> Scheduler:
        remedy = "If the model was trained for an ordinary scheduler, save the pipeline with that one."
        require(kind in get_args(Kind), f"cafm cannot follow the {kind} in {location}. {remedy}")
        sampler = cafm.make("Scheduler", kind=kind, config=config, steps=self.steps, pipeline=self.pipeline)
        is_usual = sampler.is_flow == self.is_flow and not config.get("invert_sigmas")
        if self.is_flow:
            is_usual &= config.get("prediction_type", "flow_prediction") == "flow_prediction"
            is_usual &= config.get("num_train_timesteps", 1000) == 1000
        else:
            is_usual &= config.get("prediction_type", "epsilon") in PREDICTIONS
            is_usual &= config.get("timestep_type", "discrete") == "discrete"
        require(
            is_usual,
            f"The {kind} in {location} has another path or prediction than {self.network}. {remedy}",
        )
        return sampler


def public(config: dict[str, Any]) -> dict[str, Any]:
    """Leave out the entries in which diffusers records its version and the file's origin."""
    return {name: value for name, value in config.items() if not name.startswith("_")}


def _scheduler_options(config: dict[str, Any]) -> dict[str, Any]:
    """Select what the sampler keeps. An infinite value is a default, which JSON and gin cannot hold."""
    return {
        name: value for name, value in public(config).items() if name not in SCHEDULE and value != -math.inf
    }


def other_part(model: StoredModel, part: str, needed: str) -> dict[str, bool]:
    """Return an obstacle to an export, which holds if the model's `part` is not the needed one."""
    assert model.card
    name = model.card[part]["component"]
    return {f"its {part} is {name}": name != needed}
