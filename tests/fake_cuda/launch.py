"""Runs this folder's scripts, each in a process of its own, since faking a GPU changes torch for good."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT

needs_cuda_build = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs Linux and a CUDA build of torch"
)


def run_script(name, arguments, cache):
    """Run a script without any real GPU, require it to succeed, and return the lines that it prints."""
    done = subprocess.run(
        [sys.executable, "-m", f"tests.fake_cuda.{name}", *arguments],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "CAFM_CACHE": str(cache)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.splitlines()


def result_of(name, arguments, cache):
    """Run a script, and return the JSON on its last line."""
    return json.loads(run_script(name, arguments, cache)[-1])
