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

    def read(self, checkpoint: Checkpoint) -> StoredModel | None:
        tensors, args = checkpoint.tensors, checkpoint.arguments
        projectors = {name: tensor for name, tensor in tensors.items() if name.startswith("projectors.")}
        if "x_embedder.proj.weight" not in tensors or not (projectors or args.get("path_type") in PATHS):
            return None
        if args.get("prediction", "v") != "v" or args.get("cfg_prob") == 0:
            raise cafm.UsageError(f"{checkpoint.path} predicts no velocity, or has no row for 'no class'.")
        depth = sum(bool(re.fullmatch(r"blocks\.\d+\.attn\.qkv\.weight", name)) for name in tensors)
        weights = {
            re.sub(r"^decoder_blocks\.(\d+)", lambda found: f"blocks.{depth + int(found[1])}", name): tensor
            for name, tensor in tensors.items()
            if name not in projectors
        }
        path = {"path_type": PATHS.get(args["path_type"], args["path_type"])} if "path_type" in args else {}
        model = super().read(replace(checkpoint, tensors=reverse_time(weights), arguments=path))
        assert model and model.card
        model.card["sampling"]["arguments"] |= {"channels": model.card["shape"][0], "rounding": "down"}
        return replace(model, extras=projectors)

    def export(self, model: StoredModel) -> FileExport:
        sit, names = super().export(model), {ours: theirs for theirs, ours in PATHS.items()}
        path = names.get(sit.arguments.get("path_type", "Linear"))
        model.refuse_export(
            "REPA's code", {"it has no projectors": not model.extras, "its path is VP": not path}
        )
        state = reverse_time(sit.content) | {name: tensor.clone() for name, tensor in model.extras.items()}
        usage = f"Give REPA's generate.py this file as --ckpt, with --path-type {path} and without --legacy."
        return FileExport("repa.pt", {"model": state, "ema": state}, {"path_type": path}, lambda _: usage)


def reverse_time(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turn a network of t into one of 1 − t, and back. The waves of 1 − t are linear in those of t."""
    first = weights["t_embedder.mlp.0.weight"]
    of_cos, of_sin = first.double().chunk(2, dim=1)
    rates = 10000 ** -(torch.arange(128, dtype=torch.float64) / 128)
    turned = [of_cos * rates.cos() + of_sin * rates.sin(), of_cos * rates.sin() - of_sin * rates.cos()]
    return negated(weights) | {"t_embedder.mlp.0.weight": torch.cat(turned, dim=1).float()}
