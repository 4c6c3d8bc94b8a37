"""The entropy study's statistics against worked values, and publishing from several machines."""

import itertools

import pandas as pd
import pytest
from scipy import stats
from training_support import read_error_line, train

from scripts import apply_edit, entropy_map, entropy_matches
from scripts.entropy_map import FCP, MATCH_KEY, REFERENCE


def make_matches(*rows):
    """Each row is a method, a seed, another method, another seed and the team's score."""
    matches = pd.DataFrame([("sampled", *row) for row in rows], columns=[*MATCH_KEY, "team_score"])
    return matches.assign(entropy=1.0, settings_hash="00000001")


def test_own_scores_get_welchs_test_with_holms_correction():
    scores = {REFERENCE: [1.0, 2.0, 4.0], "adaptive": [9.0, 10.0, 12.0, 13.0], "curious": [2.0, 3.0, 7.0]}
    rows = [(method, seed, method, seed, 2 * score) for method in scores for seed, score in enumerate(scores[method])]
    results = entropy_map.compute_results(make_matches(*rows), score_factor=0.5)
    for method, holm_factor in (("adaptive", 2), ("curious", 1)):
        result, expected = (
            results["sampled", "own", method],
            stats.ttest_ind(scores[method], scores[REFERENCE], equal_var=False),
        )
        assert result.difference[1:] == pytest.approx(tuple(expected.confidence_interval()))
        assert result.p_holm == pytest.approx(holm_factor * expected.pvalue)
    assert results["sampled", "own", "adaptive"].estimate.mean == 11


def test_a_pools_runs_are_strangers_only_to_the_reference():
    runs = list(itertools.product([REFERENCE, FCP], range(3)))
    scores = {(REFERENCE, REFERENCE): 1, (REFERENCE, FCP): 2, (FCP, REFERENCE): 4, (FCP, FCP): 50}
    rows = [(*first, *second, 10 if first == second else scores[first[0], second[0]]) for first in runs for second in runs]
    results = entropy_map.compute_results(make_matches(*rows), score_factor=1)
    means = {key[1:]: result.estimate.mean for key, result in results.items()}
    assert (means["strangers", REFERENCE], means["strangers", FCP], means["gap", FCP]) == (1, 3, -7)


def test_matches_of_other_settings_are_refused_and_nothing_is_lost(tmp_path):
    path = tmp_path / "lever.csv"
    entropy_matches.merge_matches(path, make_matches(("adaptive", 1, "adaptive", 1, 5.0)))
    content = path.read_bytes()
    with pytest.raises(entropy_matches.Stop, match="adaptive runs of other settings"):
        entropy_matches.merge_matches(path, make_matches(("adaptive", 2, "adaptive", 2, 6.0)).assign(settings_hash="00000002"))
    assert path.read_bytes() == content


@pytest.mark.slow
def test_two_machines_publish_into_one_study(tmp_path):
    results = tmp_path / "results"
    for machine, seeds in (("first", [1, 2]), ("second", [3])):
        for seed in seeds:
            assert train(tmp_path / machine / f"lever/{seed}", f"--env-id lever --regulariser adaptive --seed {seed}", 1) == 0
    for machine in ("first", "second", "first"):
        assert entropy_matches.main([str(tmp_path / machine), str(results)]) == 0
    matches = entropy_map.read_matches(results / "lever.csv")
    pairs = matches[matches["actions"] == "greedy"][["seed", "other_seed"]].to_numpy().tolist()
    assert pairs == [[1, 1], [1, 2], [2, 1], [2, 2], [3, 3]]
    assert entropy_map.main([str(results)]) == 0
    assert "adaptive: 3." in (results / "tables.md").read_text("utf-8")
    assert (results / "map.png").read_bytes().startswith(b"\x89PNG")


def test_an_edit_is_written_to_a_new_file_only(tmp_path, capsys):
    path = tmp_path / "copy.py"
    assert apply_edit.main(["Add curiosity", str(path)]) == 0
    content = path.read_text("utf-8")
    assert "def add_curiosity" in content
    assert apply_edit.main(["Share parameters", str(path)]) != 0 and str(path) in read_error_line(capsys)
    assert apply_edit.main(["curiosity", str(tmp_path / "other.py")]) != 0 and "'Add curiosity'" in read_error_line(capsys)
    assert path.read_text("utf-8") == content and not (tmp_path / "other.py").exists()
