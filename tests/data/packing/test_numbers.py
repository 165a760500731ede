"""A CSV of numbers, as people and spreadsheets save it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cafm.data.packing.numerals import parse_number, parse_numbers
from cafm.evaluation.stored import open_samples
from cafm.utils.errors import UsageError
from tests.data.helpers import everything, pack, shards

ROWS = [[-0.5, 1065.25], [2.0, 3.0], [13.75, 20.5], [7.0, 1.0]]
CLEAN = "a,b\n-0.5,1065.25\n2,3\n13.75,20.5\n7,1\n"
SAME = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces": CLEAN.replace(",", " , "),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "decimal commas": "a;b\n−0,5;1.065,25\n2;3\n13,75;20,5\n7;1\n",
    "quoted decimal commas": 'a,b\n"-0,5","1 065,25"\n2,3\n"13,75","20,5"\n7,1\n',
    "thousands": CLEAN.replace("1065.25", '"1,065.25"'),
    "title": "My measurements,\n\n" + CLEAN + ",\n\n",
    "joined": CLEAN.replace("2,3\n", "2,3\na,b\n"),
    "row numbers": ",a,b\n0,-0.5,1065.25\n1,2,3\n2,13.75,20.5\n3,7,1\n",
    "saved twice": ",Unnamed: 0,a,b\n0,0,-0.5,1065.25\n1,1,2,3\n2,2,13.75,20.5\n3,3,7,1\n",
    "savetxt": "# " + CLEAN,
    "trailing commas": CLEAN.replace("\n", ",\n"),
}
REFUSED = {
    CLEAN.replace("2,3", "2,n/a"): "line 3, column 'b': 'n/a' is not a number",
    CLEAN.replace("2,3", "nan,3"): "line 3, column 'a': 'nan' is not a number",
    CLEAN.replace("2,3", "2,1_000"): "'1_000' is not a number",
    CLEAN.replace("2,3", "2,"): "line 3, column 'b', is empty",
    "a,b\n,1065\n4.687,780\n": "line 2, column 'a', is empty",  # and not 0.1065 in a column "a,b"
    CLEAN.replace("2,3", "2,3,4"): "line 3, has 3 cells",
    CLEAN + "22.25,1089.75\n": "line 6, is the total",
    CLEAN.replace("a,b", "a,a"): "two columns named 'a'",
    "a;b\n1,234;5\n2,345;6\n": "may mean 1.234 or 1234",
    "a;b\n1,5;5\n2.5;6\n": "does not fit the decimal mark",
    "2019,2020,2021\n5,3,1\n4,1,2\n": "--header yes",
    "1.5,NA,0.5\n5,3,1\n4,1,2\n": "column 'column_2': 'NA'",
    "2,3,first\n1.5,2.5,1,0\n2.5,1.5,2,1\n": "line 1, has 3 cells",  # as scikit-learn's own files begin
    "a,label\n1,0.5\n2,0.7\n": "--label-column none",
    "1 200 300\n2 100 400\n": "spaces between its cells",
    "0\n1.5\n2.0\n": "--header yes",  # a Series of pandas
    "0,1\n1,1\n0,1\n": "line 3, equals the header",
    "a,b\n": "no rows",
    "": "is empty",
}


def packed(tmp_path, text, *options):
    (tmp_path / "table.csv").write_bytes(text.encode())
    assert pack(tmp_path / "table.csv", tmp_path / "out", *options) == 0
    return shards(tmp_path / "out").info, everything(tmp_path / "out")


@pytest.mark.parametrize("form", SAME)
def test_every_way_of_saving_gives_the_same_table(tmp_path, form):
    info, batch = packed(tmp_path, SAME[form])
    assert info.arrays.columns == ("a", "b") and sorted(batch["x"].tolist()) == sorted(ROWS)
    assert info.arrays.mean == pytest.approx(np.mean(ROWS, 0))
    assert info.arrays.std == pytest.approx(np.std(ROWS, 0))


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=REFUSED.values())
def test_a_doubtful_table_gets_a_message_naming_the_cause(tmp_path, capsys, text, message):
    (tmp_path / "table.csv").write_text(text)
    assert pack(tmp_path / "table.csv", tmp_path / "out") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "options", "columns", "rows"),
    [
        ("3.5,1\n2,0.5\n", [], ("column_1", "column_2"), [[2, 0.5], [3.5, 1]]),
        ("0,1\n3.5,1\n", [], ("0", "1"), [[3.5, 1]]),
        (",0\n0,3.5\n1,2\n", [], ("0",), [[2], [3.5]]),
        ("0\n2\n", [], ("column_1",), [[0], [2]]),
        ("a\n-1e-50\n1e-50\n", [], ("a",), [[-1e-50], [1e-50]]),
        ("2019,2020\n5,3\n", ["--header=yes"], ("2019", "2020"), [[5, 3]]),
        ("2019,2020\n5,3\n", ["--header=no"], ("column_1", "column_2"), [[5, 3], [2019, 2020]]),
        ("a;b\n1,250;5\n", ["--decimal=comma"], ("a", "b"), [[1.25, 5]]),
        ("a;b\n1,250;5\n", ["--decimal=point"], ("a", "b"), [[1250, 5]]),
        ("a\n1,5\n2,5\n", [], ("a",), [[1.5], [2.5]]),
        ("note,Malic acid,b\nx,1,2\n", ["--columns", "b", "malic_acid"], ("b", "Malic acid"), [[2, 1]]),
    ],
)
def test_headers_marks_and_columns(tmp_path, text, options, columns, rows):
    info, batch = packed(tmp_path, text, *options)
    assert info.arrays.columns == columns and sorted(batch["x"].tolist()) == rows


def test_a_missing_column_is_named(tmp_path, capsys):
    (tmp_path / "table.csv").write_text("alcohol,hue\n1.5,2\n")
    for option in ("--columns", "--label-column", "--fields"):
        assert pack(tmp_path / "table.csv", tmp_path / "out", option, "alkohol") == 2
        assert "has no column 'alkohol'. Did you mean alcohol?" in capsys.readouterr().err


def test_columns_become_classes_and_fields(tmp_path):
    text = "a,kind,dose,b\n1.5,red,10,2\n2.5,white,20,3\n"
    info, _ = packed(tmp_path, text, "--label-column=kind", "--fields=dose")
    assert (info.arrays.columns, info.arrays.label_place, info.arrays.whole) == (("a", "b"), 1, (1,))
    batch = everything(tmp_path / "out", fields=["dose"])
    found = zip(batch["x"][:, 0].tolist(), batch["label"].tolist(), batch["dose"].tolist(), strict=True)
    assert info.class_names == ("red", "white") and sorted(found) == [(1.5, 0, 10), (2.5, 1, 20)]


def test_values_far_from_zero_keep_their_digits(tmp_path):
    info, batch = packed(tmp_path, "time\n1700000001\n1700000003\n")
    assert info.arrays.std == (1,) and sorted(batch["x"][:, 0].tolist()) == [1700000001, 1700000003]


@settings(derandomize=True, max_examples=100, database=None)
@given(st.floats(-1e12, 1e12), st.sampled_from(["{:,.3f}", "{!r}", "{:.6e}"]))
def test_a_number_is_read_alike_with_either_mark(number, form):
    text = form.format(number)
    expected = float(text.replace(",", ""))
    assert parse_numbers([text], ".") == [expected]
    assert parse_number(text.translate(str.maketrans(".,", ",.")), ",") == expected


def test_joined_packs_have_the_statistics_of_all_their_rows(tmp_path):
    first, second = "1,0.1,5,2,a\n3,0.1,5,4,b\n", "900,0.1,7,2.5,a\n800,0.1,7,1,a\n700,0.1,7,3,b\n"
    for name, rows in {"first": first, "second": second, "both": first + second}.items():
        (tmp_path / f"{name}.csv").write_text("w,x,y,z,label\n" + rows)
        assert pack(tmp_path / f"{name}.csv", tmp_path / name) == 0
    joined, both = (
        shards(path).info.arrays for path in (f"{tmp_path}/first::{tmp_path}/second", tmp_path / "both")
    )
    assert (*joined.mean, *joined.std) == pytest.approx((*both.mean, *both.std)) and joined.std[1] == 0
    assert (joined.whole, joined.class_counts) == (both.whole, both.class_counts) == ((0, 2), (3, 2))


def test_advice_fits_the_command_that_reads_the_table(tmp_path):
    (tmp_path / "a.csv").write_text("a;b\n1,234;5\n")
    with pytest.raises(UsageError, match=r"cafm pack \S+a.csv OUT$"):
        everything(tmp_path / "a.csv")
    with pytest.raises(UsageError, match=r"--decimal comma\. These are options of `cafm pack`"):
        open_samples(tmp_path / "a.csv", None, None, 0)
