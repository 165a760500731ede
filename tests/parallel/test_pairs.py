"""Every pair of execution settings gives the gradients of the plain path."""

from importlib.util import find_spec
from itertools import combinations, product

import pytest
import torch
from safetensors.torch import save_file

import cafm
from cafm.cli.bench.accuracy import TOLERANCE
from cafm.training.costs import can_compile
from tests.helpers import ON_DIGITS, experiment_for, randomized, relative_error
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start

CAFM = "gin/small/cafm.gin"
# One step of each player. At the rate 0, Adam's first moment is half of that step's gradient.
RUN = [
    *ON_DIGITS["SiT"],
    "STEPS=2",
    "WARMUP=0",
    "Alternating.ratio=1",
    "BATCH=8",
    "Optimizer.betas=(0.5, 0.9)",
]
RUN += ["generator/Optimizer.rate=0", "discriminator/Optimizer.rate=0", "Execution.preview_every=None"]
FACTORS = {
    "Execution.compile": [False, True],
    "Execution.recompute": [False, True],
    "PARALLEL": ["one", "ddp", "fsdp"],
    "PRECISION": ["float32", "bf16"],
    "passes": [1, 2],
    "JVP.mode": ["reverse", "forward"],
    "Execution.attention": ["plain", "tiled", "triton"] if find_spec("triton") else ["plain", "tiled"],
}


def pairs_in(case):
    """Forward mode ignores the attention method, so such a case proves nothing about that method."""
    ignored = "Execution.attention" if case["JVP.mode"] == "forward" else None
    pairs = set(combinations(case.items(), 2))
    return {pair for pair in pairs if ignored not in dict(pair) or "JVP.mode" in dict(pair)}


def covering_cases():
    """Few cases among which every pair of values occurs, chosen greedily."""
    candidates = [dict(zip(FACTORS, values, strict=True)) for values in product(*FACTORS.values())]
    # Triton's interpreter has no bf16 arithmetic. The tests marked `gpu` cover that pair.
    candidates = [case for case in candidates if not {"triton", "bf16"} <= set(case.values())]
    missing, cases = set().union(*map(pairs_in, candidates)), []
    while missing:
        cases.append(max(candidates, key=lambda case: len(pairs_in(case) & missing)))
        missing -= pairs_in(cases[-1])
    return cases


CASES = covering_cases()


def name_of(case):
    return "-".join(map(str, case.values()))


def micro_batch(case):
    return f"MICRO_BATCH={8 // (1 if case['PARALLEL'] == 'one' else 2) // case['passes']}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds the starting weights, and a finished run for each case."""
    root = tmp_path_factory.mktemp("pairs")
    arguments = experiment_for(CAFM, *RUN).networks[0][1]._spec.arguments
    torch.manual_seed(0)
    save_file(randomized(cafm.make("SiT", **arguments)).state_dict(), root / "start.safetensors")

    def run(case):
        settings = [f"{name}={value}" for name, value in case.items() if name != "passes" and value != "one"]
        return (
            CAFM,
            [*RUN, f"INIT={root}/start.safetensors", micro_batch(case), *settings],
            root / name_of(case),
        )

    alone = [run(case) for case in CASES if case["PARALLEL"] == "one"]
    together = [run(case) for case in CASES if case["PARALLEL"] != "one"]
    finish(start(alone, TRITON_INTERPRET="1"), timeout=1800)
    finish(start(together, on_loopback(free_port()), TRITON_INTERPRET="1", CAFM_TIMEOUT="900"), timeout=1800)
    return root


def gradient(folder, player):
    state = saved_state(folder)
    return torch.cat([t.flatten() for name, t in state.items() if name.startswith(f"{player}/first_moment/")])


@pytest.mark.slow
@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_gradients_equal_those_of_the_plain_path(case, root):
    # Random numbers belong to a micro-batch, so the plain run needs micro-batches of the same size.
    plain = [*RUN, f"INIT={root}/start.safetensors", micro_batch(case), "Execution.compile=False"]
    exact, rounded = (
        cafm.train(CAFM, [*plain, f"PRECISION={precision}"], root / f"{micro_batch(case)}-{precision}")
        for precision in ("float32", case["PRECISION"])
    )
    for player in ("discriminator", "generator"):
        expected = gradient(exact, player)
        # In bf16 each path rounds in other places, so a case may be twice as far off as the plain path is.
        rounding = relative_error(gradient(rounded, player), expected)
        assert rounding < TOLERANCE[case["PRECISION"]]
        error = relative_error(gradient(root / name_of(case), player), expected)
        assert error < TOLERANCE["float32"] + 2 * rounding, player
