"""``progress.csv``, after pandas or a spreadsheet has saved it again."""

import io

import numpy as np
import pandas as pd
import pytest

from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.histories import read_progress

HEADER = "timesteps,seconds,ep_rew_mean,ep_rew/Cat,train/loss\n"
CLEAN = f"{HEADER}800,0.25,-2500.5,1.125,nan\n1600,10.50,3,2.125,1e-05\n"
COLUMNS = {
    "timesteps": [800, 1600],
    "seconds": [0.25, 10.5],
    "ep_rew_mean": [-2500.5, 3],
    "ep_rew/Cat": [1.125, 2.125],
    "train/loss": [np.nan, 1e-5],
}
TABLE = pd.read_csv(io.StringIO(CLEAN))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "progress.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_progress(RunFolder(tmp_path, "env"), needed=["ep_rew_mean"]).columns

    return read


RESAVED = {
    "no final newline": CLEAN.rstrip(),
    "half a line": f"{CLEAN}2400,11.",
    "sorted, with an index": TABLE.sort_values("timesteps", ascending=False).to_csv(),
    "saved twice": pd.read_csv(io.StringIO(TABLE.to_csv())).to_csv(),
    "columns reversed, and notes": TABLE.iloc[:, ::-1].assign(notes=["a, b", "3"]).to_csv(index=False),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "thousands": CLEAN.replace("1600", '"1,600"').replace("-2500.5", '"-2,500.5"'),
    "German thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1600", "1.600"),
    "Excel's Unicode text": TABLE.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "a title and blank rows": f"\ufeffRésumé of timesteps\n,,,,\n{CLEAN},,,,\n\n",
    "pasted twice": CLEAN + CLEAN,
}


@pytest.mark.parametrize("name", RESAVED)
def test_a_resaved_file_gives_the_clean_files_numbers(read, name):
    np.testing.assert_equal(read(RESAVED[name]), {column: np.array(cells) for column, cells in COLUMNS.items()})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{HEADER}1.600,1,2,3,4\n", r"'1\.600' on line 2 could be 1\.6 or 1600"),
        (CLEAN.replace(",3,", ",#DIV/0!,"), "line 3 has '#DIV/0!' under 'ep_rew_mean'"),
        (CLEAN.replace("0.25,", ""), "line 2 has 4 cells, for 5 columns"),
        (f"{CLEAN}800,1,2,3,4\n", "lines 2 and 4 differ, but both are for step 800"),
        (f"{CLEAN},1,2,3,4\n", "line 4 has no whole number under 'timesteps'"),
        (CLEAN.replace("train/loss", "seconds"), "two columns called 'seconds'"),
        (CLEAN.replace("ep_rew_mean", "return"), "no column 'ep_rew_mean'"),
        (CLEAN.removeprefix(HEADER), "no line names the column 'timesteps'"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_resuming_keeps_every_row_and_the_edited_file_or_else_changes_nothing(tmp_path, capsys):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    settings = ["--algo", "ippo", "--env", "batched/simple_push", "-params", "n_steps:25", "n_epochs:1"]
    assert main(["train", *settings, "-n", "50", "-f", str(tmp_path)]) == 0
    (run,) = RunFolder.within(tmp_path)
    resume = ["train", "--resume", str(run.path), "-n"]
    assert main([*resume, "75"]) == 0
    assert not list(run.path.glob("*.old*"))
    before = pd.read_csv(run.progress)

    run.progress.write_text(f"{run.progress.read_text()}Total\n")
    damaged = files()
    assert main([*resume, "100"]) == 1
    assert "has 1 cells" in capsys.readouterr().err
    assert files() == damaged

    edited = before[::-1].assign(notes="fine").to_csv(sep=";", decimal=",").rstrip().encode()
    run.progress.write_bytes(edited)
    assert main([*resume, "100"]) == 0
    after = pd.read_csv(run.progress)
    pd.testing.assert_frame_equal(after[: len(before)][before.columns], before, check_dtype=False)
    assert after["timesteps"].tolist() == list(range(25, 101))
    assert after["seconds"].is_monotonic_increasing
    assert (run.path / "progress.old1.csv").read_bytes() == edited
