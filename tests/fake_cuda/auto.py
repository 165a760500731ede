"""As a script: take gin/auto.gin through all of its work on the fake GPU, and print what it did as JSON.

    python -m tests.fake_cuda.auto GIN_FILE [NAME=VALUE ...]

Every number that the GPU reports is 1, so D seems to have learnt, and G gets its turns.
"""

import json
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from cafm.config.config import Config
from cafm.models import integrity
from cafm.parallel.world import World
from cafm.training import data_part
from cafm.training.checkpoint_files import Progress
from cafm.training.experiment import assemble
from cafm.training.outputs import Outputs
from cafm.training.start import fit_discriminators
from cafm.training.trainer import Trainer
from cafm.utils import nested
from tests.fake_cuda.device import CUDA, FakeGPU
from tests.fake_cuda.rehearse import Undropped

STEPS = 10  # before and after the components' state is saved and restored


def train(trainer, fields, steps):
    """Return the kind of each step."""
    kinds = []
    for step in steps:
        player, records = trainer.step(step, trainer.micro_batches(step, fields))
        assert {value.device for record in records for value in record.values()} == {CUDA}
        kinds.append("replay" if player == "discriminator" and "advantage" not in records[0] else player)
    return kinds


def main(file, *overrides):
    experiment = assemble(Config.load([file], overrides))
    fields, conditioner = experiment.data.first_samples(experiment.data.batch), experiment.data.conditioner
    if hasattr(conditioner, "encode"):  # the fake GPU would say that every caption is dropped
        call = type(conditioner).__call__
        type(conditioner).__call__ = lambda self, fields, drop: call(self, fields, Undropped(drop))
    # The fake GPU is a dispatch mode, which other threads do not see.
    integrity.ThreadPoolExecutor = lambda _: nullcontext(SimpleNamespace(map=map))
    data_part.default_device = lambda: CUDA
    with tempfile.TemporaryDirectory() as name, FakeGPU():
        folder = Path(name)
        trainer = Trainer(experiment, World(CUDA))
        fit_discriminators(experiment)
        outputs = Outputs(experiment, trainer, folder)
        outputs.score_start(0)
        before = train(trainer, fields, range(STEPS))
        (folder / "state").write_bytes(nested.to_bytes(trainer.components.state_dict()))
        trainer.components.load_state_dict(nested.read(folder / "state", CUDA), same_ranks=True)
        after = train(trainer, fields, range(STEPS, 2 * STEPS))
        scores = outputs.evaluate(2 * STEPS)
        outputs.finish(Progress(2 * STEPS), model_written=False)
        files = [path.name for path in folder.iterdir()]
    print(json.dumps({"steps": [before, after], "scores": list(scores), "files": files}))


if __name__ == "__main__":
    main(*sys.argv[1:])
