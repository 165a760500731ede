"""A run that reads from S3, loses connections and is killed ends with the weights of a run on local files."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import cafm
from tests.data.helpers import pack
from tests.helpers import ROOT, assert_identical, final_state

RECIPE = ROOT / "gin/small/cafm.gin"
SETTINGS = ["STEPS=120", "BATCH=16", "CHECKPOINT_EVERY=10", "MLP.width=16", "WARMUP=4", "REFERENCE=None"]
SETTINGS += ["Execution.preview_every=None", "Shards.workers=2"]
# The command, with the limits lowered so that this small data is read as a large one is.
AS_LARGE = """
import sys
from cafm.cli import main
from cafm.data import index, indexed, remote_index
index.WHOLE_BYTES = indexed.MEMORY_BYTES = 0
remote_index.CHUNK_BYTES = 200_000
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("cache_gb", [0, 0.001])
def test_the_weights_are_those_of_a_local_run(s3, tmp_path, large, cache_gb):
    assert pack("digits-test", tmp_path / "shards", "--shard-size=250") == 0
    local = cafm.train(RECIPE, [*SETTINGS, f"DATA={tmp_path / 'shards'}"], tmp_path / "local")
    settings = [*SETTINGS, f"DATA={s3.upload(tmp_path / 'shards')}", f"Shards.cache_gb={cache_gb}"]
    out, s3.server.drop_every = tmp_path / "remote", 7
    command = [sys.executable, "-c", AS_LARGE, "train", f"--gin={RECIPE}", f"--out={out}"]
    command += [f"--set={setting}" for setting in settings]

    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as run:
        while not list(out.glob("checkpoints/step-*/manifest.json")):
            assert run.poll() is None
            time.sleep(0.01)
        os.killpg(run.pid, signal.SIGKILL)
    assert not (out / "summary.json").exists()
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True)

    assert b"Resuming" in output.stderr and s3.server.dropped > 5
    assert_identical(final_state(out), final_state(local))
    files = [path for folder in (out, os.environ["CAFM_CACHE"]) for path in Path(folder).rglob("*")]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"SECRET" not in written + output.stdout + output.stderr
