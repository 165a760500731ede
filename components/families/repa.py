"""REPA's SiT (Yu et al., 2025), which has projectors besides, and whose time and velocity run our way."""

import re
from dataclasses import replace

import torch

import cafm
from cafm.components.families.sit import SiTFamily, negated
from cafm.contracts.family import Checkpoint, FileExport, StoredModel

PATHS = {"linear": "Linear", "cosine": "GVP"}  # REPA's names, and ours


@cafm.register("family")
class REPA(SiTFamily):
    """REPA's checkpoints, read as a SiT. Their projectors are kept for `cafm export --format repa`."""

    format = "repa"

    def __init__(self) -> None:
        super().__init__(unused_channels=False)  # REPA's code cannot load them

    def read(self, checkpoint: Checkpoint) -> StoredModel | None:
        tensors, args, path = checkpoint.tensors, checkpoint.arguments, checkpoint.arguments.get("path_type")
        projectors = {name: tensor for name, tensor in tensors.items() if name.startswith("projectors.")}
        if "x_embedder.proj.weight" not in tensors or not (projectors or path in PATHS):
            return None
        if args.get("prediction", "v") != "v" or args.get("cfg_prob") == 0:
            raise cafm.UsageError(f"{checkpoint.path} predicts no velocity, or has no row for 'no class'.")
        depth = sum(bool(re.fullmatch(r"blocks\.\d+\.attn\.qkv\.weight", name)) for name in tensors)
        weights = {
            re.sub(r"^decoder_blocks\.(\d+)", lambda found: f"blocks.{depth + int(found[1])}", name): tensor
            for name, tensor in tensors.items()
            if name not in projectors
        }
        as_sit = args | {"path_type": PATHS.get(str(path), path), "prediction": "velocity"}
        model = super().read(replace(checkpoint, tensors=reverse_time(weights), arguments=as_sit))
        assert model and model.card
        model.card["sampling"]["arguments"] |= {"channels": model.card["shape"][0], "rounding": "down"}
        return replace(model, extras=projectors)

    def export(self, model: StoredModel) -> FileExport:
        sit, names = super().export(model), {ours: theirs for theirs, ours in PATHS.items()}
        path = names.get(sit.arguments.get("path_type", "Linear"))
        obstacles = {"it has no projectors": not model.extras, "its path is VP": not path}
        model.refuse_export("REPA's code", obstacles)
        state = reverse_time(sit.content) | {name: tensor.clone() for name, tensor in model.extras.items()}
        usage = f"Give REPA's generate.py this file as --ckpt, with --path-type {path} and without --legacy."
        return FileExport("repa.pt", {"model": state, "ema": state}, {"path_type": path}, lambda _: usage)


def reverse_time(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turn a network of t into one of 1 − t, and back. cos and sin of ω(1 − t) are linear in those of ωt."""
    first = weights["t_embedder.mlp.0.weight"]
    of_cos, of_sin = first.double().chunk(2, dim=1)
    omega = 10000 ** -(torch.arange(128, dtype=torch.float64) / 128)
    rotated = [of_cos * omega.cos() + of_sin * omega.sin(), of_cos * omega.sin() - of_sin * omega.cos()]
    return negated(weights) | {"t_embedder.mlp.0.weight": torch.cat(rotated, dim=1).float()}
