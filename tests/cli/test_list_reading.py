"""A list means the same however it was saved, or is refused by its line."""

import csv
import io
import shlex
import shutil
from pathlib import Path

import pytest

import tunefarm
from tunefarm.cli.list_reading import Line, read_list
from tunefarm.cli.workloads import ListFile
from tunefarm.client.window import SEARCHING_AT_ONCE
from tunefarm.core.budget import Budget
from tunefarm.formats.workload_lists import MAX_LINES
from tunefarm_tracker.jobs.slots import MIN_SLOTS

CLEAN = """\
# The encoder, at 128 tokens
matmul 128 3072 768 --epilogue bias,gelu --constant b
softmax 1024 768  # "scores"
layernorm 128 1024 --eps 0.001 --residual
attention 1 12 1..512 64 --mask --dtype float16 --layout bshd --target v100
einsum 'bmk,bkn->mbn' b=2 m=64 n=32 k=2048 --trials 8
"""
MEANT = [
    (tunefarm.matmul(128, 3072, 768, epilogue="bias,gelu", constant="b"), None, None),
    (tunefarm.softmax(1024, 768), None, None),
    (tunefarm.layernorm(128, 1024, eps=0.001, residual=True), None, None),
    (tunefarm.attention(1, 12, range(1, 513), 64, mask=True, dtype="float16", layout="bshd"), None, "v100"),
    (tunefarm.einsum("bmk,bkn->mbn", b=2, m=64, n=32, k=2048), 8, None),
]
ROWS = [shlex.split(line, comments=True) or [line] for line in CLEAN.splitlines()]


def saved(rows, **dialect):
    """A spreadsheet pads every row to the widest, and has empty ones."""
    text, width = io.StringIO(), max(map(len, rows)) + 1
    csv.writer(text, **dialect).writerows([*row, *[""] * (width - len(row))] for row in (*rows, [], []))
    return text.getvalue()


def formatted(number):
    return [[number(int(cell)) if cell.isdigit() else cell for cell in row] for row in ROWS]


SAVED = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": saved(ROWS, delimiter="\t").encode("utf-16"),
    "a comment in a Windows code page": CLEAN.replace("encoder", "modèle").encode("cp1252"),
    "blank rows and no last line break": "\n \t\n" + CLEAN.replace("\n", "\n\n").rstrip(),
    "tabs": CLEAN.replace(" ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "upper case": CLEAN.upper(),
    "title case": CLEAN.title(),
    "a word processor's dashes and quotes": CLEAN.replace("--", "\u2013").replace("'", "\u2019"),
    "whole commands": CLEAN.replace("\nmatmul", "\n$ tunefarm tune matmul").replace(" --constant", " \\\n --constant"),
    "twice": f"\ufeff{CLEAN}\ufeff{CLEAN.upper()}",
    "a line in each cell": saved([[line] for line in CLEAN.splitlines()]),
    "a word in each cell": saved(ROWS),
    "an empty first column": saved([["", *row] for row in ROWS]),
    "all quoted": saved(ROWS, quoting=csv.QUOTE_ALL),
    "semicolons and decimal commas": "sep=;\n" + saved(ROWS, delimiter=";").replace("0.001", "0,001"),
    "thousands": saved(formatted("{:,}".format)),
    "thousands between tabs": saved(formatted("{:,}".format), delimiter="\t"),
    "decimals": saved(formatted("{:.2f}".format)),
}


@pytest.fixture
def read(tmp_path):
    def read(content, budget=None, target=None, **options):
        (path := tmp_path / "list.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_list(ListFile(str(path), options), budget, target)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_list_means_the_same_however_it_was_saved(form, read):
    found = [(line.asked, line.budget.trials, line.target and line.target.lower()) for line in read(SAVED[form])]
    assert found == MEANT


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("matmull 8 8 8", "did you mean matmul?"),
        ("matmul 8 8", "matmul takes 3 sizes, not 2"),
        ("matmul 8 -8 8", "size N is"),
        ("matmul,1.02E+03,8,8", "size M is '1.02E+03'"),
        ("matmul 8 8 768,128", "768,128 may be one number or several"),
        ("matmul 32.000 8 8", "size M is '32.000'"),
        ("attention,1,1,8,8,#NAME?", "a spreadsheet wrote #NAME?"),
        ("matmul,8,8,#DIV/0!", "a spreadsheet wrote #DIV/0!"),
        ('"matmul 8 8 8', "is not closed"),
        ("matmul 8 8 8 --trails 3", "did you mean --trials?"),
        ("matmul 8 8 8 --trials 0", "--trials is"),
        ("matmul 8 8 8 --trials", "requires an argument"),
        ("matmul 8 8 8 --from other.txt", "--from is for the whole list"),
        ("softmax 8 8 --constant b", "softmax takes no --constant"),
        ("--dtype float16", "no workload given"),
        ("missing.toml", "missing.toml"),
        ("matmul 8 8 8 " * 400, "more than 4,096 characters"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(line, cause, read):
    with pytest.raises(tunefarm.InputError) as error:
        read(f"# A comment\r\n\r\nsoftmax 8 8\r\n{line}\r\nsoftmax 8\r\n")
    assert "list.txt, line 4: " in str(error.value) and cause in str(error.value)
    assert str(error.value).endswith("(also bad: line 5)")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# Nothing\n,,,\n", "lists no workload"),
        ("operator,M,N,K\nmatmul,8,8,8\n", "line 1: it is no workload; if it is a heading, start it with #"),
        (b"PK\x03\x04\x14\x00", "is not a text file"),
        ("softmax 8 8\n" * (MAX_LINES + 1), "more than 100,000 lines"),
    ],
    ids=["empty", "heading", "workbook", "long"],
)
def test_a_file_that_is_no_list_is_refused(content, cause, read):
    with pytest.raises(tunefarm.InputError, match=cause):
        read(content)


def test_the_commands_options_are_defaults_for_the_lines_that_take_them(read):
    text = "matmul 8 8 8\nsoftmax 8 8 --dtype float32 --trials 2 --target t4"
    first, second = read(text, Budget(trials=5, seed=1), "cpu", dtype="float16", constant="b")
    assert (first.asked, first.budget, first.target) == (
        tunefarm.matmul(8, 8, 8, dtype="float16", constant="b"),
        Budget(trials=5, seed=1),
        "cpu",
    )
    assert (second.asked, second.budget, second.target) == (tunefarm.softmax(8, 8), Budget(trials=2, seed=1), "t4")
    with pytest.raises(tunefarm.InputError, match="takes --mask; leave it out"):
        read(text, mask=True)


def test_a_file_is_found_beside_the_list_in_any_letter_case(read, tmp_path):
    job = min((Path(__file__).parents[2] / "examples").rglob("*.toml"))
    shutil.copytree(job.parent, tmp_path / "my kernels")
    (line,) = read(f'"MY KERNELS\\{job.name.upper()}"')
    assert line.asked == tunefarm.read_job(tmp_path / "my kernels" / job.name)


def test_a_models_jobs_share_its_trials_and_seconds():
    network = tunefarm.Network({tunefarm.softmax(rows, 8): 1 for rows in range(1, 3 * MIN_SLOTS + 1)})
    budgets = [budget for _, budget, _ in Line("", 0, network, Budget(trials=500, seconds=60), None).jobs()]
    assert sum(budget.trials for budget in budgets) == 500
    assert SEARCHING_AT_ONCE == MIN_SLOTS and [budget.seconds for budget in budgets] == [20] * 3 * MIN_SLOTS
    with pytest.warns(UserWarning, match="reaches only 5 of the model's 48 workloads"):
        assert len(list(Line("", 0, network, Budget(trials=5), None).jobs())) == 5
