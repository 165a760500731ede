"""Random weights in the formats of the pretrained extractors and the autoencoder."""

import pytest
import torch


def vae(kind="AutoencoderKL", depth=4, width=4, groups=2, **options):
    import diffusers

    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * depth,
        "up_block_types": ("UpDecoderBlock2D",) * depth,
    }
    sizes = {"block_out_channels": (width,) * depth, "norm_num_groups": groups, "layers_per_block": 1}
    return getattr(diffusers, kind)(**blocks, **sizes, **options)


@pytest.fixture(scope="session")
def inception_weights(tmp_path_factory):
    """Random weights in torch-fidelity's format, scaled so that the signal reaches the last layer."""
    inception = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng([]):
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.manual_seed(0)
        tensors = inception.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"]).state_dict()
    path = tmp_path_factory.mktemp("inception") / "weights.pth"
    torch.save({name: t * 6**0.5 if name.endswith("conv.weight") else t for name, t in tensors.items()}, path)
    return str(path)


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=56
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("dinov2"))
    return folder


@pytest.fixture(scope="session")
def tiny_vae(tmp_path_factory):
    """The folder of a random autoencoder with stride 2."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        vae(depth=2, width=8, groups=4).save_pretrained(folder := tmp_path_factory.mktemp("pipeline") / "vae")
    return folder
