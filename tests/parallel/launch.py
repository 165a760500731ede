"""Starts real processes for the tests. As a script, it is one rank that trains a list of runs."""

import gc
import json
import os
import re
import signal
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from cafm.config.config import Config
from cafm.data import indexed
from cafm.parallel.world import World
from cafm.training import checkpoints
from cafm.training.checkpoints import Checkpoints
from cafm.training.experiment import assemble
from cafm.training.folder import checkpoint_path
from cafm.training.logs import read_metrics
from cafm.training.restore import restore
from cafm.training.trainer import Trainer
from tests.data.helpers import numbers_in
from tests.helpers import CPU, ROOT

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(ROOT),
    "CAFM_TIMEOUT": "120",
}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start(runs, torchrun=(), **environment):
    """Each run is (gin file, overrides, folder)."""
    command = [
        sys.executable,
        *["-m", "torch.distributed.run", *torchrun] * bool(torchrun),
        "-m",
        "tests.parallel.launch",
    ]
    return subprocess.Popen(
        [*command, json.dumps(runs, default=str)],
        env={**os.environ, **ENVIRONMENT, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def on_loopback(port, ranks=2):
    return [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]


def finish(process, status=0, timeout=400):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    assert process.returncode == status, output[-4000:]
    return output


def saved_state(folder):
    """The last checkpoint, loaded into a single process whatever wrote it."""
    config = Config.load([folder / "config.gin"])
    trainer = Trainer(assemble(config, resumed=config), World(CPU), resuming=True)
    restore(trainer, checkpoint_path(folder, Checkpoints(folder, World(CPU), keep=1).latest().step))
    return trainer.state()


def assert_close(folder, reference):
    torch.testing.assert_close(saved_state(folder), saved_state(reference), rtol=1e-9, atol=1e-9)
    for ours, theirs in zip(*(read_metrics(f / "metrics.jsonl") for f in (folder, reference)), strict=True):
        names = [name for name, value in theirs.items() if name != "images_per_second" and value is not None]
        assert [ours[name] for name in names] == pytest.approx(
            [theirs[name] for name in names], rel=1e-6, abs=1e-9
        )


def _arrange_fault(rank, place, step, fault):
    """At the given step of one rank: a signal to itself, or NaN in its data."""
    if os.environ.get("RANK", "0") != rank:
        return
    original_step, original_commit = Trainer.step, Checkpoints._commit

    def faulty_step(self, number, batches):
        if number == int(step) and fault == "NaN":
            batches = (batch._replace(x=batch.x * torch.nan) for batch in batches)
        elif number == int(step):
            os.kill(os.getpid(), getattr(signal, fault))
        return original_step(self, number, batches)

    def faulty_commit(self, progress):
        if progress["step"] == int(step):
            os.kill(os.getpid(), getattr(signal, fault))
        original_commit(self, progress)

    if place == "step":
        Trainer.step = faulty_step
    else:
        Checkpoints._commit = faulty_commit


def _resident(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _report_memory():
    """Print the most that each step holds beyond the state."""
    original = Trainer.step

    def step(self, number, batches):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, result = _resident("VmRSS"), original(self, number, batches)
        print("extra bytes", _resident("VmHWM") - before, flush=True)
        return result

    Trainer.step = step


def _report_saving():
    """Print the most that a save holds beyond what training does, and the size of the whole state."""
    original = Checkpoints.save

    def save(self, progress, state, *rest):
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
        original(self, progress, state, *rest)
        self.wait()
        os.write(1, f"\nsaving took {_resident('VmHWM') - before}\n".encode())

    checkpoints.FILE_BYTES = 4 << 20
    Checkpoints.save = save


def _report_leftovers():
    """Print how many parameters of earlier runs are alive when a run begins, and the mesh's timeouts."""
    original, earlier = Trainer.__init__, []

    def build(self, *arguments, **options):
        os.write(1, f"\nleft over: {sum(found() is not None for found in earlier)}\n".encode())
        original(self, *arguments, **options)
        earlier.extend(weakref.ref(p) for player in self.players.values() for p in player.model.parameters())
        for group in self.layout._mesh.get_all_groups():
            os.write(1, f"\ntimeout: {group._get_backend(CPU).options._timeout.total_seconds():g}\n".encode())

    gc.disable()  # a large run's parameters are too old for a collection to happen by chance
    Trainer.__init__ = build


def _report_samples():
    """Print the numbers of the samples that each step gets."""
    original, indexed.MEMORY_BYTES = Trainer.micro_batches, 0  # so that workers read even a tiny data set

    def micro_batches(self, step, fields):
        os.write(1, f"\nsamples of {self.data.source.path}: {numbers_in(fields)}\n".encode())
        return original(self, step, fields)

    Trainer.micro_batches = micro_batches


if __name__ == "__main__":
    from cafm.cli import main

    if fault := os.environ.get("FAULT"):
        _arrange_fault(*fault.split())
    if os.environ.get("REPORT_MEMORY") == os.environ.get("RANK", "0"):
        _report_memory()
    if os.environ.get("REPORT_SAVING"):
        _report_saving()
    if os.environ.get("REPORT_LEFTOVERS"):
        _report_leftovers()
    if os.environ.get("REPORT_SAMPLES"):
        _report_samples()
    runs = json.loads(sys.argv[1])
    shared = (len(runs) > 1 or "RESUME" in os.environ) and "RANK" in os.environ
    if shared:
        torch.distributed.init_process_group("gloo")  # once, since joining again would race for the port
    for file, overrides, folder in runs:
        command = ["train", f"--gin={file}", f"--out={folder}", *(f"--set={text}" for text in overrides)]
        while status := main(command):
            if not (os.environ.get("RESUME") and status > 128):
                sys.exit(status)
        if os.environ.get("REPORT_GROUPS"):
            threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
            os.write(1, f"\nopen groups: {threads.count('pt_gloo_runloop') // 2}\n".encode())  # two each
    if shared:
        torch.distributed.destroy_process_group()
