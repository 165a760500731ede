"""What each kind of component promises. Everywhere, t = 0 is data and t = 1 is noise.

Components draw random numbers from torch's default generator, which the loop seeds for each micro-batch.
`options.py` lists the attributes that a component may leave out.
"""

from cafm.core.contracts import data, evaluation, family, flow, sampling, training

KINDS: dict[str, type] = {
    "interpolant": flow.Interpolant,
    "time_sampler": flow.TimeSampler,
    "network": flow.Network,
    "objective": training.Objective,
    "formulation": training.Formulation,
    "contrastive": training.Contrastive,
    "regularizer": training.Regularizer,
    "schedule": training.Schedule,
    "curve": training.Curve,
    "optimizer": training.OptimizerMethod,
    "source": data.Source,
    "codec": data.Codec,
    "conditioner": data.Conditioner,
    "sampler": sampling.Sampler,
    "extractor": evaluation.Extractor,
    "metric": evaluation.Metric,
    "family": family.Family,
}

# What the run passes to a constructor, and a gin file therefore does not.
SUPPLIED: dict[str, tuple[str, ...]] = {
    "network": ("shape", "classes", "output", "target_time"),
    "formulation": ("build",),
    "conditioner": ("classes", "class_names", "empty_classes", "fields"),
}
