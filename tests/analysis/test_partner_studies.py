"""Results with strangers, their jackknife, the matrix of seeds, and exploitability."""

from itertools import permutations, product

import numpy as np
import pytest
from scipy import stats
from synthetic_runs import BASE, RECO, load_envs, write_evaluation, write_seeds

from decentralised_ppo.analysis.crossplay import read_crossplay
from decentralised_ppo.analysis.jackknife import Jackknife
from decentralised_ppo.analysis.partners import find_partner_studies
from decentralised_ppo.report import partners
from decentralised_ppo.report.crossplay_tables import make_lineup_table
from decentralised_ppo.report.style import COLOURS

RECO_NAME = "RECO ξ=0.1 κ=20"
SCORES = np.array([[10.0, 1, 2], [3, 11, 4], [5, 6, 15]])


def write_matrix(path, scores, method=BASE, extra=(), **options):
    """`scores` is the team's [first agent's seed, second agent's seed], with NaN where there is no match."""
    matches = {pair: (value / 2, value / 2) for pair, value in np.ndenumerate(scores) if np.isfinite(value)}
    return write_evaluation(path, [(method, seed, extra) for seed in range(len(scores))], matches, **options)


def load_studies(*paths, envs=(), reference=None):
    return find_partner_studies([read_crossplay(path) for path in paths], envs, reference)


def make_pool_keys(identity, *training_partners, pool="pool2-abc"):
    settings = {"partners": pool, "train_agents": ["a", "b"]}
    return {"identity": identity, "training_partners": training_partners, "settings": settings}


def test_own_partner_strangers_and_gap_equal_worked_values(tmp_path):
    base_file, reco_file = write_matrix(tmp_path / "1.json", SCORES), write_matrix(tmp_path / "2.json", 3 * SCORES + 9, RECO)
    greedy_file = write_matrix(tmp_path / "3.json", np.where(np.eye(3), SCORES + [1, 2, 6], np.nan), actions="greedy")
    (study,) = load_studies(base_file, reco_file, base_file, greedy_file)
    # The six matches of strangers average 3.5, and without each seed in turn 5, 3.5 and 2. These are the pseudo-values.
    strangers, own = np.array([0.5, 3.5, 6.5]), SCORES.diagonal()
    for quantity, sample in {"own": own, "strangers": strangers, "gap": strangers - own, "greedy_gain": [1, 2, 6]}.items():
        expected = np.mean(sample), *stats.ttest_1samp(sample, 0).confidence_interval()
        assert study.results[0].estimate_quantity(quantity) == pytest.approx(expected)
    for quantity, samples in {
        "strangers": (3 * strangers + 9, strangers),
        "gap": (3 * (strangers - own), strangers - own),
    }.items():
        (test,) = study.compare_quantity(quantity).values()
        expected = stats.ttest_ind(*samples, equal_var=False)
        assert (*test.difference[1:], test.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    table, _ = partners.make_partner_tables(study)
    assert [table.rows[1][name] for name in ("Strangers", "p (strangers)", "Gap")] == [
        "19.50 ± 22.36",
        "0.079",
        "−25.50 ± 7.45",
    ]


def test_the_verdict_judges_by_strangers(tmp_path):
    (study,) = load_studies(write_matrix(tmp_path / "1.json", SCORES), write_matrix(tmp_path / "2.json", SCORES + 50, RECO))
    verdict = partners.make_partner_verdict(study)
    assert list(verdict) == ["Reference", "Higher score with strangers than with base"]
    assert verdict["Reference"] == [
        "Base: own partner 12.00 [5.43, 18.57]; strangers 3.50 [−3.95, 10.95]; gap −8.50 [−10.98, −6.02]; 3 seeds"
    ]
    (sentence,) = verdict["Higher score with strangers than with base"]
    assert sentence.startswith(f"{RECO_NAME}: difference 50.00 [43.20, 56.80]") and "p = 1); 3 seeds" in sentence


def test_two_seeds_get_no_interval_with_strangers_and_no_test(tmp_path):
    (study,) = load_studies(write_matrix(tmp_path / "1.json", SCORES[:2, :2]), write_matrix(tmp_path / "2.json", SCORES, RECO))
    assert study.results[0].estimate_quantity("strangers") == (2, None, None)
    assert "three seeds" in partners.make_partner_verdict(study)["Not tested"][0]


@pytest.mark.parametrize(
    "difference",
    [{"game_hash": "1"}, {"env_kwargs": {"N": 3}, "env_overrides": {"N": 3}}, {"actions": "greedy"}, {"random_steps": 5}],
)
def test_files_of_different_environments_are_not_pooled(tmp_path, difference):
    studies = load_studies(write_matrix(tmp_path / "1.json", SCORES), write_matrix(tmp_path / "2.json", -SCORES, **difference))
    assert [study.results[0].estimate_quantity("strangers").mean for study in studies] == [3.5, -3.5]


def test_runs_of_different_environment_versions_are_not_strangers_of_one_setting(tmp_path):
    players = [(BASE, seed, {"game_hashes": [version]}) for seed, version in enumerate("112")]
    matches = {pair: (value, 0) for pair, value in np.ndenumerate(SCORES)}
    (study,) = load_studies(write_evaluation(tmp_path / "1.json", players, matches))
    assert [(result.setting.name, result.estimate_quantity("strangers").mean) for result in study.results] == [
        ("Base (env_source=1)", 2)
    ]


def test_a_training_partner_is_never_a_stranger(tmp_path):
    players = [(BASE, seed, {"identity": f"base{seed}"}) for seed in range(5)]
    players += [(BASE, seed, make_pool_keys(f"fcp{seed}", "base0", "base1")) for seed in (7, 8)]
    scores = np.full((7, 7), 2.0)
    scores[5:, 5:], scores[5:, :2], scores[:2, 5:], scores[5:, 2:5], scores[2:5, 5:] = 1000, 20, 20, 6, 8
    path = write_evaluation(tmp_path / "1.json", players, {pair: (value, 0) for pair, value in np.ndenumerate(scores)})
    (study,) = load_studies(path)
    base, pooled = study.results
    assert (pooled.setting.name, pooled.setting.base) == ("Base with pool2-abc", base.setting)
    assert [pooled.estimate_quantity(name).mean for name in ("own", "strangers", "gap")] == [20, 7, -13]
    assert study.compare_quantity("strangers")[pooled.setting].difference.mean == 5
    rows = make_lineup_table(read_crossplay(path)).rows
    assert {row["Team return"] for row in rows if row["Partners"] == "strangers"} == {"2.00", "6.00", "8.00"}
    assert {row["Partners"] for row in rows if row["Team return"] == "1000.00"} == {"self-play", "related runs"}


def test_the_reference_and_the_entropy_come_from_the_training_runs(tmp_path):
    for gamma in (0.9, 0.99):
        write_seeds(tmp_path / "runs", [1, 2, 3], [RECO], gamma=gamma, updates={"entropy_a": [gamma]})
    reference = f"{RECO_NAME} (gamma=0.99)"  # the evaluation has only one RECO, whose name needs no gamma
    envs, _ = load_envs(tmp_path / "runs", reference=reference)
    files = write_matrix(tmp_path / "1.json", SCORES - 1), write_matrix(tmp_path / "2.json", SCORES, RECO)
    (study,) = load_studies(*files, envs=envs, reference=reference)
    assert [test.difference.mean for test in study.compare_quantity("strangers").values()] == [-1]
    ax = list(partners.make_partner_plots(study, "", COLOURS))[-1].draw(None).axes[0]
    assert ax.lines[0].get_xydata().tolist() == [[pytest.approx(0.99), 3.5]]
    assert ax.collections[-1].get_offsets().tolist() == [[0.99, 2.75], [0.99, 3.5], [0.99, 4.25]]


def test_clustering_puts_the_seeds_of_a_convention_together(tmp_path):
    conventions = np.array([0, 1, 2, 1, 0, 2, 0, 1])
    scores = 10 * (conventions[:, None] == conventions) + np.random.default_rng(0).random((8, 8))
    scores[0, 4] = scores[1, 2] = scores[2, 1] = np.nan
    (study,) = load_studies(write_matrix(tmp_path / "1.json", scores))
    matrix = study.make_seed_matrix(study.settings[0])
    assert np.count_nonzero(np.diff(conventions[matrix.index])) == 2
    np.testing.assert_allclose(matrix, scores[np.ix_(matrix.index, matrix.index)])


def test_exploitability_is_the_mean_of_the_best_responses_scores(tmp_path):
    players, matches = [], {}
    for method, seed in product((BASE, RECO), range(3)):
        target, name = len(players), f"{method[0]}{seed}"
        responses = [
            (BASE, seed, make_pool_keys(f"{kind}-{name}", name, pool=f"{kind}-{method[0]}")) for kind in ("good", "poor")
        ]
        players += [(method, seed, {"identity": name}), *responses]
        gain = seed + (20 if method is BASE else 1)
        for response, score in ((target + 1, gain), (target + 2, 0.5)):  # playing first is worth 3
            matches |= {(response, target): (score + 3, -score - 3), (target, response): (3 - score, score - 3)}
    matches[1, 3] = (500, -500)  # against a run that it did not train with
    (study,) = load_studies(write_evaluation(tmp_path / "1.json", players, matches))
    assert [[row[0], row[2], row[4]] for row in next(partners.make_partner_tables(study)).cells] == [
        ["Base", "24.00 ± 2.48", "21.00 ± 2.48"],
        [RECO_NAME, "5.00 ± 2.48", "2.00 ± 2.48"],
    ]
    assert partners.make_partner_verdict(study)["Lower exploitability than with base"][0].startswith(
        f"{RECO_NAME}: difference −19.00"
    )


def simulate_seed_effects(rng, effects, pairs):
    """Each run adds its own effect to every match. The true mean is 0."""
    return {pair: effects[pair[0]] + effects[pair[1]] + rng.normal(0, 0.5) for pair in pairs}


def simulate_study(scenario, seed_count, rng):
    """Return an estimate whose true value is 0, and the matches' values if they are of one setting."""
    base, other = ([(name, seed) for seed in range(seed_count)] for name in "ab")
    effects = dict(zip(base + other, rng.normal(size=2 * seed_count)))
    matches = simulate_seed_effects(rng, effects, permutations(base, 2))
    if count := {"conventions": 3, "two conventions": 2}.get(scenario):  # two runs share one with probability 1 / count
        conventions = dict(zip(base, rng.integers(count, size=seed_count)))
        matches = {
            pair: 0.1 * value + (conventions[pair[0]] == conventions[pair[1]]) - 1 / count for pair, value in matches.items()
        }
    if scenario == "few matches":  # as if --max-matches had sampled half of them
        matches = dict(list(matches.items())[index] for index in rng.permutation(len(matches))[::2])
    statistic = Jackknife.from_matches(matches)
    if scenario in ("two settings", "held-out strangers"):
        pairs = permutations(other, 2) if scenario == "two settings" else product(other, base)
        statistic = Jackknife.from_matches(simulate_seed_effects(rng, effects, pairs)) - statistic
    return statistic.compute_test()[0], list(matches.values())


def measure_coverage(scenario, seed_count, study_count):
    rng = np.random.default_rng(0)
    estimates = [simulate_study(scenario, seed_count, rng)[0] for _ in range(study_count)]
    return np.mean([low <= 0 <= high for _, low, high in estimates])


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["seed effects", "conventions", "few matches", "two settings", "held-out strangers"])
def test_the_jackknife_has_95_percent_coverage(scenario):
    assert 0.92 < measure_coverage(scenario, 5, 600) < 0.99


def test_an_even_split_between_two_conventions_keeps_an_interval():
    """Every run then has the same mean with strangers, so that leaving one out changes nothing."""
    runs = [("base", seed) for seed in range(10)]
    matches = {(first, second): float(first[1] % 2 == second[1] % 2) for first, second in permutations(runs, 2)}
    pair_values = [1] * 20 + [0] * 25
    expected = (4 / 9, *stats.ttest_1samp(pair_values, 0).confidence_interval())
    assert Jackknife.from_matches(matches).compute_test()[0] == pytest.approx(expected)
    assert expected[1] < 0.5 < expected[2]  # the true probability of sharing a convention


def test_an_interval_over_matches_would_be_too_narrow():
    rng = np.random.default_rng(0)
    samples = np.array([simulate_study("seed effects", 5, rng)[1] for _ in range(200)])
    assert np.mean(stats.ttest_1samp(samples, 0, axis=1).pvalue > 0.05) < 0.7
