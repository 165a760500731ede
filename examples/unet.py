"""Post-train a network that cafm did not write: diffusers' UNet2DModel, as G and as D.

A foreign network needs three things declared, all here: its time, its prediction, and a scalar head.
"""

from diffusers import UNet2DModel
from tensordict import TensorDict
from torch import Tensor, nn

import cafm
from cafm.contracts.flow import Output, Prediction


@cafm.register("network")
class UNet(nn.Module):
    """`pretrained` is a folder saved by diffusers. Without it the network is a small, fresh one.

    Say how it was trained: what it predicts, and which timesteps meant data and noise.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int = 0,
        output: Output = "field",
        pretrained: str | None = None,
        prediction: Prediction = "velocity",
        data_time: float = 0,
        noise_time: float = 1000,
    ) -> None:
        super().__init__()
        self.prediction = prediction  # cafm turns "data" and "noise" into a velocity
        self.data_time, self.noise_time = data_time, noise_time
        self.scalar = output == "scalar"
        if pretrained:
            self.unet = UNet2DModel.from_pretrained(pretrained, use_safetensors=True, low_cpu_mem_usage=False)
            self.unet.train()
        else:
            self.unet = UNet2DModel(
                in_channels=shape[0],
                out_channels=shape[0],
                block_out_channels=(16, 32),
                down_block_types=("DownBlock2D", "DownBlock2D"),
                up_block_types=("UpBlock2D", "UpBlock2D"),
                layers_per_block=1,
                norm_num_groups=4,
                num_class_embeds=classes + 1,  # the last is "no class"
            )
        if self.scalar:  # D starts from G's tensors of the same name; the head is its own
            self.head = nn.Linear(self.unet.conv_out.in_channels, 1)
            self.unet.conv_out = nn.Identity()

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        timestep = self.data_time + t * (self.noise_time - self.data_time)  # cafm's t is 0 at the data
        label = None if self.unet.class_embedding is None else condition["label"]
        output = self.unet(x, timestep, label).sample
        if self.scalar:
            return self.head(output.mean((2, 3)))[:, 0]
        reversed_time = self.noise_time < self.data_time
        return -output if reversed_time and self.prediction == "velocity" else output
