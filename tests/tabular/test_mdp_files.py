from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import run_expecting_error, run_expecting_success

from cpid.tabular.mdp.files import read_mdp
from cpid.tabular.migrations import migrate_format_2_config

pytestmark = pytest.mark.usefixtures("skip_run_plot")
VALID_CSV = """state,action,next_state,probability,reward
NA,wait,NA,0.5,4
NA,wait,007,0.5,6
NA,sell,007,1,1234.5
007,wait,007,1,-1
"""
HEADER = VALID_CSV.splitlines(keepends=True)[0]


def read_csv_text(text):
    Path("mdp.csv").write_bytes(text.encode())
    return read_mdp(Path("mdp.csv"))


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        "My model, version 2\n\n" + VALID_CSV.replace("\nNA,sell", "\n,,,,\n\nNA,sell"),
        VALID_CSV.replace("next_state", "Next State").replace("reward", "REWARD"),
        VALID_CSV.replace("0.5,4", "50%,4").replace("0.5,6", "1/2,6"),
        VALID_CSV.replace("1234.5", '"1,234.5"'),
        VALID_CSV.replace("-1", "(1)"),
        VALID_CSV.replace("\n", ",note\n"),
    ],
)
def test_csv_format_variants(text):
    mdp = read_csv_text(text)
    assert (mdp.state_names, mdp.action_names) == (["NA", "007"], ["wait", "sell"])
    assert mdp.transitions.toarray().tolist() == [[0.5, 0.5], [0, 1], [0, 1]]
    assert mdp.rewards.tolist() == [5, 1234.5, -1]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("0.5,4", "0.4,4", "state NA, action wait sum to 0.9"),
        ("0.5,4", "0.49,4", "sum to 0.99"),
        ("0.5,4", "-0.5,4", "line 2 has probability -0.5; it must be finite and at least 0"),
        ("0.5,6", "nan,6", "line 3 has probability nan, which is not a number"),
        ("0.5,6", "0.5,", "line 3 has no reward"),
        ("1234.5", "1234,5", "line 4 has more fields"),
        ("sell,007", "sell,gone", "line 4 leads to state gone, which has no actions"),
        ("007,wait", "007,WAIT", "wait and WAIT differ only in letter case"),
        (VALID_CSV, 'A "title\n\n' + VALID_CSV.replace("-1", "-1,0,0"), "Expected 6 fields in line 7"),
        ("reward", "payoff", "missing column reward"),
        (VALID_CSV, VALID_CSV.splitlines()[0], "no transitions"),
        (VALID_CSV, "state;action;next_state;probability;reward\na;b;a;1;1.234", "ambiguous"),
    ],
)
def test_invalid_csv_error(old, new, expected):
    with pytest.raises(ValueError, match=expected):
        read_csv_text(VALID_CSV.replace(old, new))


def test_rounded_probabilities_and_numeric_label_order():
    rows = "".join(f"{state},go,{successor}.0,0.33,3\n" for state in (10, 2, 1) for successor in (1, 2, 10))
    mdp = read_csv_text(HEADER + rows)
    assert mdp.state_names == ["1", "2", "10"]
    assert mdp.transitions.toarray() == pytest.approx(np.full((3, 3), 1 / 3), abs=1e-15)
    assert mdp.rewards == pytest.approx([3, 3, 3])


@pytest.mark.parametrize(("encoding", "delimiter"), [("cp1252", ";"), ("utf-16", "\t"), ("utf-8-sig", ";")])
def test_excel_encodings(encoding, delimiter):
    text = "state;action;next_state;probability;reward\r\nZürich;año;Zürich;1;-0,5\r\nGenève;5 €;Zürich;1;-2\r\n"
    Path("mdp.csv").write_bytes(text.replace(";", delimiter).encode(encoding))
    mdp = read_mdp(Path("mdp.csv"))
    assert (mdp.state_names, mdp.action_names) == (["Zürich", "Genève"], ["año", "5 €"])
    assert mdp.rewards.tolist() == [-0.5, -2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["≤5", "→", "é", "±1", "状态"])
def test_short_unicode_file_is_decoded(name, encoding):
    Path("mdp.csv").write_text(HEADER + f"a,{name},a,1,1\n", encoding=encoding)
    assert read_mdp(Path("mdp.csv")).action_names == [name]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_non_ascii_character_at_end_of_large_file_is_decoded(encoding):
    Path("mdp.csv").write_text(HEADER + "a,x,a,0,1\n" * 30_000 + "a,x,a,1,1\na,é,a,1,1\n", encoding=encoding)
    assert read_mdp(Path("mdp.csv")).action_names == ["x", "é"]


@pytest.mark.parametrize("content", [b"PK\x03\x04\x14\x00\x81" * 20, VALID_CSV.encode() + b"\x81\x8d,x,NA,1,1"])
def test_undecodable_file_is_rejected(content):
    Path("mdp.csv").write_bytes(content)
    with pytest.raises(ValueError, match="not text in UTF-8"):
        read_mdp(Path("mdp.csv"))


@pytest.mark.parametrize(
    "names", [["0", "1,000", "2,000", "1"], ["0.5", "1.0", "2.0"], ["1.0", "2.0"], ["1.1", "1.10"]]
)
def test_label_spelling_is_preserved(names):
    mdp = read_csv_text(HEADER + "".join(f'"{name}","{name}","{names[-1]}",1,1\n' for name in names))
    assert mdp.state_names == mdp.action_names == names
    assert set(mdp.transitions.indices) == {len(names) - 1}


def test_duplicate_row_detection():
    with pytest.raises(ValueError, match=r"line 4 repeats the transition of line 3.* sum to 1\.01"):
        read_csv_text(HEADER + "a,x,a,0.99,0\na,x,b,0.01,-1000\na,x,b,0.01,-1000\nb,x,a,1,0\n")
    for probability in ("1/6", "0.17"):
        assert read_csv_text(HEADER + f"a,x,a,{probability},3\n" * 6).rewards == pytest.approx([3])


def test_normalization_is_limited_to_rounding_error():
    assert read_csv_text(HEADER + "a,x,a,0.933,1\na,x,a,0.0667,1\n").rewards == pytest.approx([1])
    with pytest.raises(ValueError, match=r"sum to 1\.0012"):
        read_csv_text(HEADER + "a,x,a,0.25,1\na,x,a,0.7512,1\n")


def test_solution_round_trip_with_labels():
    Path("mön (1).csv").write_text(VALID_CSV)
    common_arguments = ("algo=pid_vi", "env=MdpFile", "env.path=mön (1).csv", "discount=0.5")
    run_expecting_success(*common_arguments, "hydra.run.dir=best")
    run_expecting_success(*common_arguments, "task=evaluation", "algo.policy=best/solution.csv", "hydra.run.dir=again")
    run_expecting_success(*common_arguments, "task=evaluation", "algo.policy=wait", "hydra.run.dir=wait")
    for run_directory, action, value in (("best", "sell", 1233.5), ("again", "sell", 1233.5), ("wait", "wait", 6)):
        solution = pd.read_csv(f"{run_directory}/solution.csv", keep_default_na=False)
        assert solution.to_numpy().tolist() == [
            ["NA", pytest.approx(value), action],
            ["007", pytest.approx(-2), "wait"],
        ]


def test_formula_labels_are_escaped_and_round_trip():
    Path("mdp.csv").write_text(HEADER + "=1+1,+1,@SUM(A1),1,1\n=1+1,-5,=1+1,1,0\n@SUM(A1),-left,=1+1,1,1\n")
    common_arguments = ("algo=policy_iteration", "env=MdpFile", "env.path=mdp.csv", "discount=0.5")
    run_expecting_success(*common_arguments, "hydra.run.dir=best")
    run_expecting_success(*common_arguments, "task=evaluation", "algo.policy=best/solution.csv", "hydra.run.dir=again")
    for run_directory in ("best", "again"):
        assert pd.read_csv(f"{run_directory}/solution.csv").to_numpy().tolist() == [
            ["'=1+1", pytest.approx(2), "'+1"],
            ["'@SUM(A1)", pytest.approx(2), "'-left"],
        ]


def test_undiscounted_value_is_success_probability():
    Path("mdp.csv").write_text(
        HEADER + "play,bet,won,0.4,1\nplay,bet,lost,0.6,0\nwon,stay,won,1,0\nlost,stay,lost,1,0\n"
    )
    run_expecting_success("algo=pid_vi", "env=MdpFile", "env.path=mdp.csv", "discount=1", "hydra.run.dir=run")
    assert pd.read_csv("run/solution.csv")["value"].tolist() == pytest.approx([0.4, 0, 0])


def test_npz_actions_first():
    np.savez("mdp.npz", transitions=[[[1, 0], [1, 0]], [[0, 1], [0, 1]]], rewards=[0, 1])
    for flag, expected in (("true", [1, 2]), ("false", [0, 2])):
        run_expecting_success(
            "algo=vi",
            "env=MdpFile",
            "env.path=mdp.npz",
            f"env.actions_first={flag}",
            "discount=0.5",
            f"hydra.run.dir={flag}_",
        )
        assert pd.read_csv(f"{flag}_/solution.csv")["value"].tolist() == pytest.approx(expected, abs=1e-6)


def test_ambiguous_npz_requires_actions_first():
    np.savez("mdp.npz", transitions=[[[1, 0], [1, 0]], [[0, 1], [0, 1]]], rewards=[0, 1])
    assert "pass env.actions_first=false if" in run_expecting_error("algo=vi", "env=MdpFile", "env.path=mdp.npz")


@pytest.mark.parametrize(
    ("path", "stored", "expected"),
    [
        ("a.npz", {}, False),
        ("a.npz", {"actions_first": False}, False),
        ("a.npz", {"actions_first": True}, True),
        ("a.csv", {"actions_first": False}, None),
    ],
)
def test_migration_preserves_array_layout(path, stored, expected):
    config = migrate_format_2_config({"env": {"name": "MdpFile", "path": path, **stored}})
    assert config["env"]["actions_first"] is expected


def test_resume_rejects_changed_mdp_file():
    Path("mdp.csv").write_text(VALID_CSV)
    run_expecting_success("algo=vi", "env=MdpFile", "env.path=mdp.csv", "max_iterations=3", "hydra.run.dir=run")
    Path("mdp.csv").write_text(VALID_CSV.replace("-1", "-20"))
    assert "start a new run" in run_expecting_error("resume=run", "max_iterations=6")


def test_dense_and_columnar_npz():
    np.savez("dense.npz", transitions=[[[0, 1]], [[1, 0]]], rewards=[[2], [3]])
    np.savez("columns.npz", state=[0, 1], action=[0, 0], next_state=[1, 0], probability=[1, 1], reward=[2, 3])
    for name in ("dense.npz", "columns.npz"):
        mdp = read_mdp(Path(name))
        assert (mdp.transitions.toarray().tolist(), mdp.rewards.tolist()) == ([[0, 1], [1, 0]], [2, 3])
    np.savez("other.npz", P=[1])
    assert "expected the arrays transitions and rewards" in run_expecting_error(
        "algo=vi", "env=MdpFile", "env.path=other.npz"
    )
