"""Finding runs, parsing their files, and rejecting invalid ones."""

import json
import shutil

import numpy as np
import pytest
from synthetic_runs import load_env, load_envs, write_run, write_seeds

from decentralised_ppo.analysis.csv_logs import read_episodes
from decentralised_ppo.analysis.inputs import find_inputs
from decentralised_ppo.analysis.run_metadata import read_run_metadata
from decentralised_ppo.errors import Stop

HEADER = "step,length,return_a,return_b,score_a,score_b\n"
ROWS = "10,10,-1.5,2,-3,4\n20,10,0.25,1,5,6\n"


def parse_episodes(root, content, status="finished"):
    run_directory = write_run(root, [0], config={"status": status})
    (run_directory / "episodes.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return {name: list(column) for name, column in read_episodes(read_run_metadata(run_directory)).items()}


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS,
        "\ufeff" + (HEADER + ROWS + ",,,,,\n,,,,,\n\n").replace("\n", "\r\n"),
        HEADER + ROWS.rstrip(),
        (HEADER + ROWS).replace("\n", ",,\n"),
        (HEADER + ROWS).replace(",", ", "),
        'note,length,step,return_a,return_b,score_a,score_b\n,10,1E+01,"-1.5",2,-3,4\nodd,10,20,0.25,1,5,6\n',
    ],
)
def test_equivalent_csv_formats_parse_equally(tmp_path, text):
    assert parse_episodes(tmp_path, text) == {
        "step": [10, 20],
        "length": [10, 10],
        "return_a": [-1.5, 0.25],
        "return_b": [2, 1],
        "score_a": [-3, 5],
        "score_b": [4, 6],
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (ROWS, "no column step"),
        ((HEADER + ROWS).replace(",", ";"), "comma-separated"),
        (HEADER.replace("score_b", "score_a") + ROWS, "score_a appears twice"),
        (HEADER.replace("return_b", "return_c") + ROWS, "no column return_b"),
        (HEADER + ROWS.replace("-1.5", "-1,5"), "6 fields in line 2, saw 7"),
        (HEADER + ROWS.replace("0.25", '"0,25"'), "line 3: return_a is '0,25'"),
        ((HEADER + ROWS).replace(",", ";").replace(".", ","), "';' between cells and has decimal commas"),
        (HEADER + ROWS.replace("-1.5", "-1,5"), "line 2.*Decimal commas"),
        (HEADER + ROWS.replace("0.25", "0,25"), "line 3.*Decimal commas"),
        (HEADER + ROWS.replace("0.25", '"0,25"'), "line 3.*decimal comma"),
        (HEADER.replace("step", "Step") + ROWS, "no column step: it was renamed"),
        (HEADER.replace("length", "steps") + ROWS, "no column length: it was renamed"),
        (HEADER + ROWS + "\n30,10,1", "line 5: return_b is empty"),
        (HEADER + ROWS.replace("0.25", "inf"), "line 3: return_a is 'inf'"),
        (HEADER + ROWS.replace("20,", "20.48,"), "line 3: step is not an integer"),
        (HEADER + ROWS + ROWS, "line 4: step decreases"),
        (HEADER + ROWS + HEADER, "line 4: step is 'step'"),
        (HEADER + ROWS.replace("0.25", "0.\0\0"), "NUL"),
        ((HEADER + ROWS).encode() + b"\xe9\n", "not UTF-8"),
    ],
)
def test_invalid_csv_error_names_file_and_cause(tmp_path, content, cause):
    with pytest.raises(Stop, match=rf"^[^\n]*episodes\.csv: [^\n]*{cause}[^\n]*$"):
        parse_episodes(tmp_path, content)


def test_info_columns_may_have_empty_or_absent_cells(tmp_path):
    header = HEADER.replace("\n", ',info_won,"info_a,b"\n')
    columns = parse_episodes(tmp_path, header + "10,10,1,1,1,1\n20,10,1,1,1,1,,3\n30,10,1,1,1,1,1.0,\n")
    np.testing.assert_equal([columns["info_won"], columns["info_a,b"]], [[np.nan, np.nan, 1], [np.nan, 3, np.nan]])
    with pytest.raises(Stop, match="line 2: info_won is 'yes'"):
        parse_episodes(tmp_path, header + "10,10,1,1,1,1,yes,\n")


def test_a_running_run_is_read_up_to_its_last_whole_line(tmp_path):
    assert parse_episodes(tmp_path, HEADER + ROWS + "30,10,-", "running")["step"] == [10, 20]
    for start in ("", "step,len", HEADER):
        assert parse_episodes(tmp_path, start, "running") == {}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "format 2 is unknown"),
        ({"status": "done"}, "status 'done'"),
        ({"agents": ["a", "a"]}, "different names"),
        ({"agents": ["a"]}, "one entry for each"),
        ({"settings": {"env_id": "game"}}, "'seed' is missing"),
        ({"settings": []}, "settings should be of type dict"),
    ],
)
def test_invalid_config_error_names_file_and_cause(tmp_path, change, cause):
    with pytest.raises(Stop, match=rf"config\.json: .*{cause}"):
        read_run_metadata(write_run(tmp_path, [0], config=change))


def test_only_runs_are_found_and_each_once(tmp_path):
    run, new = write_seeds(tmp_path / "sweep", [1, 2])
    (new / "episodes.csv").unlink()
    for name, text in {"config.json": json.dumps({"jobs": 2}), "logs/config.json": "{", "logs/1.out": "", "ppo.py": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    (evaluation := run / "evaluation-greedy.json").touch()
    inputs = find_inputs([tmp_path, run, evaluation])
    assert (inputs.runs, inputs.evaluations) == ([run, new], [evaluation])


def test_damaged_runs_stop_the_report_unless_skipped(tmp_path):
    _, truncated, without_config = write_seeds(tmp_path, [1, 2, 3])
    (truncated / "episodes.csv").write_text(HEADER + "10,10")
    (without_config / "config.json").unlink()
    with pytest.raises(Stop, match="config.json: No such file.*--skip-damaged"):
        load_envs(tmp_path)
    (env,), warnings = load_envs(tmp_path, skip_damaged=True)
    assert [run.status for run in env.settings[0].runs] == ["finished", "damaged"]
    assert str(without_config) in warnings[0] and str(truncated) in warnings[1]


def test_a_damaged_config_beside_a_checkpoint_is_not_skipped(tmp_path):
    (tmp_path / "config.json").write_text("{")
    (tmp_path / "checkpoint.pt").touch()
    with pytest.raises(Stop, match="config.json: not valid JSON"):
        load_envs(tmp_path)


def test_a_renamed_updates_column_is_an_error(tmp_path):
    write_run(tmp_path, [0], updates={"Entropy A": [1]})
    with pytest.raises(Stop, match="updates.csv: the column entropy_a was renamed to 'Entropy A'"):
        load_envs(tmp_path)


def test_missing_rows_cause_a_warning(tmp_path):
    path = write_run(tmp_path, np.zeros(100), updates={"seconds": [1, 2]}) / "episodes.csv"
    assert load_envs(tmp_path)[1] == []
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:51]))
    assert "add up to 500 timesteps, but the run trained for 1,000" in load_envs(tmp_path)[1][0]


def test_a_copy_is_not_a_second_seed(tmp_path):
    original, _ = write_seeds(tmp_path, [1, 3], updates={"seconds": [0.5]})
    shutil.copytree(original, tmp_path / "same")
    config = shutil.copytree(original, tmp_path / "with new seed") / "config.json"
    config.write_text(config.read_text().replace('"seed": 0', '"seed": 9'))
    write_run(tmp_path / "earlier", [50], seed=1, config={"status": "running"})
    write_run(tmp_path, np.full(20, 3), seed=5, updates={"seconds": [0.6]})  # plays like seed 1, but is a run of its own
    (setting,) = load_env(tmp_path).settings
    assert list(setting.get_sample("final_return")) == [1, 3, 3]
    assert setting.count_runs("copy") == 3
