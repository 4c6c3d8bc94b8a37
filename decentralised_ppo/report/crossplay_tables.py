"""The formatted tables of an evaluation file."""

from collections import Counter
from collections.abc import Iterator

from decentralised_ppo.analysis.crossplay import CrossPlay
from decentralised_ppo.analysis.metrics import REWARD_KINDS
from decentralised_ppo.report.markup import Table, format_count, format_estimate, format_percentage


def make_lineup_table(crossplay: CrossPlay) -> Table:
    titles = {"distance": "Distance"} if "distance" in crossplay.outcomes else crossplay.outcomes
    optional = {} if crossplay.sides else {"return": "Team return", "score": "Team score", "distance": "Distance"}
    optional = {metric: title for metric, title in optional.items() if metric not in titles}
    titles = titles | optional | {name: name for name in crossplay.info_names}
    rows = []
    for lineup in crossplay.lineups:
        methods = lineup.methods[:1] if crossplay.kind == "self-play" else lineup.methods
        row = {"Agents": " / ".join(methods), "Partners": lineup.relation, "Matches": str(len(lineup.values))}
        row |= {title: format_estimate(lineup.estimate_mean(metric)) for metric, title in titles.items()}
        episodes = format_count(lineup.counts["episodes"], "episode")
        rows.append(row | {"Played": f"{episodes}, {lineup.counts['distinct']} distinct"})
    caption = f"Means over matches, with {crossplay.action_mode} actions."
    caption += " Self-play takes every agent from one run, and has a 95% interval over runs."
    if crossplay.kind == "cross-play":
        caption += " The other matches share runs, so they are not independent and get no interval here."
    ranks = {} if crossplay.competitive else {f"Team {kind}": 1 for kind in REWARD_KINDS}
    return Table(crossplay.kind, caption, rows, ranks, optional_columns=optional.values())


def make_excluded_players_table(crossplay: CrossPlay) -> Table:
    rows = [
        {"Player": player.label, "Status": player.status}
        | {"Timesteps": f"{player.timesteps:,}", "Directory": str(player.run_directory)}
        for player in crossplay.excluded_players
    ]
    caption = "These runs had not finished when they were evaluated, so no match of theirs is counted."
    return Table("players-not-counted", caption, rows, for_paper=False)


def _count_wins(crossplay: CrossPlay, method: str, agent_index: int, opponents: set[str]) -> Counter[str]:
    """Count the episodes that `method` won, lost and played as one agent against `opponents`."""
    total = Counter[str]()
    for lineup in crossplay.lineups:
        if lineup.methods[agent_index] == method and lineup.methods[1 - agent_index] in opponents - {method}:
            won, lost = (lineup.counts[f"wins_{index}"] for index in (agent_index, 1 - agent_index))
            total.update(won=won, lost=lost, played=lineup.counts["episodes"] * ("wins_0" in lineup.counts))
    return total


def make_win_rate_table(crossplay: CrossPlay, against_random: bool) -> Table:
    rows = []
    trained = {setting.name for player, setting in crossplay.setting_by_player.items() if player.is_trained}
    opponents = set(crossplay.methods) - trained if against_random else trained
    for method in crossplay.methods:
        first, second = (_count_wins(crossplay, method, agent_index, opponents) for agent_index in (0, 1))
        if (total := first + second)["played"] and method in trained:
            columns = {"Won as first": (first, "won"), "Won as second": (second, "won")}
            if first["played"] == second["played"]:  # otherwise the effect of the agent order would bias the total
                columns |= {"Won": (total, "won"), "Lost": (total, "lost")}
            row = {"Method": method}
            for title, (counts, key) in columns.items():
                if counts["played"]:
                    row[title] = format_percentage(counts[key], counts["played"])
            rows.append(row | {"Episodes": str(total["played"])})
    subject, name = ("random play", "win-rates-against-random") if against_random else ("the other methods", "win-rates")
    caption = f"Head to head against {subject}, as each agent. The higher score wins an episode; the rest were drawn."
    return Table(name, caption, rows, {"Won as first": 1, "Won as second": 1, "Won": 1, "Lost": -1})


def make_crossplay_tables(crossplay: CrossPlay) -> Iterator[Table]:
    if crossplay.competitive:
        yield from (make_win_rate_table(crossplay, against_random) for against_random in (False, True))
    yield from (make_lineup_table(crossplay), make_excluded_players_table(crossplay))
