import json

import pytest

from cafm.cli import main
from cafm.evaluation.benchmarks import GENEVAL
from cafm.evaluation.sampling.record import SamplingRecord

DPG = """out, 1/dpg/0.png, 1.0, 0.5, 0.5, 1.0, 0.75
out, 1/dpg/COCOval1.png, 0.0, 0.5, 0.5, 1.0, 0.5
Model: dpg
L1 category scores:
\trelation: 40.0
\tentity: 86.6549
\tother: 50.0
\tglobal: 100.0
\tattribute: 30.0
L2 category scores:
\tglobal -: 1.0
\tentity - whole: 2.0
DPG-Bench score: 62.5
"""


def table(capsys, *paths):
    assert main(["table", *map(str, paths)]) == 0
    heading, _, *rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.split("\n") if "|" in line]
    return [dict(zip(map(str.strip, heading), map(str.strip, row), strict=True)) for row in rows]


def sampled(folder, count, guidance):
    SamplingRecord("", "png", count, 0, {"guidance": guidance}, "", None, True).write(folder)
    return folder


def geneval(path, prompt):
    verdicts = {tag: [True, False] for tag in GENEVAL} | {"position": [True] * 10}
    rows = [{"tag": tag, "correct": x, "prompt": prompt} for tag, values in verdicts.items() for x in values]
    path.write_text("\n".join(map(json.dumps, rows)))


def test_geneval_averages_tasks_and_tells_expanded_prompts(tmp_path, capsys):
    geneval(sampled(tmp_path / "cafm", 20, 4.0) / "geneval.jsonl", "A cow grazes.")
    geneval(tmp_path / "theirs.jsonl", "a photo of a cow")
    ours, theirs = table(capsys, tmp_path / "cafm", tmp_path / "theirs.jsonl")
    assert [ours[name] for name in ("Method", "PE", "CFG", "Position", "Colors", "Overall")] == [
        *("cafm", "Yes", "4", "1.00", "0.50", "0.58")
    ]
    assert (theirs["PE"], theirs["CFG"]) == ("No", "?")


@pytest.mark.parametrize("name", ["dpg.txt", "dpg/dpg-bench_20270101-101010_results.txt"])
def test_dpg_bench_takes_its_first_level_of_categories(name, tmp_path, capsys):
    (tmp_path / "fm" / "dpg").mkdir(parents=True)
    (sampled(tmp_path / "fm", 8, 1.0) / name).write_text(DPG)
    (row,) = table(capsys, tmp_path / "fm")
    assert list(row.values()) == ["fm", "No", "100.00", "86.65", "30.00", "40.00", "50.00", "62.50", "8"]


@pytest.mark.parametrize(
    ("text", "count", "message"),
    [
        (DPG, 12, "scores 8 images, but"),
        (DPG.partition("Model")[0], 8, "finished DPG-Bench run"),
        (DPG.replace("0.5, 0.5, 1.0, ", ""), 8, "--pic-num 4"),
    ],
)
def test_partial_results_are_refused(text, count, message, tmp_path, capsys):
    (sampled(tmp_path, count, 1.0) / "dpg.txt").write_text(text)
    assert main(["table", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("last", "count", "status"),
    [("COCOval1", 12, 0), ("COCOval1", 16, 2), ("partiprompts97", 8, 0), ("partiprompts97", 12, 2)],
)
def test_only_the_prompt_that_dpg_benchs_scorer_always_fails_on_may_be_missing(last, count, status, tmp_path):
    (sampled(tmp_path, count, 1.0) / "dpg.txt").write_text(DPG.replace("COCOval1", last))
    (tmp_path / "dpg").mkdir()
    (tmp_path / "dpg" / "partiprompts97.png").touch()
    assert main(["table", str(tmp_path)]) == status
