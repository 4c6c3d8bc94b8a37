"""Which edits to a released script change its acting code, and which changes to an actor a probe records."""

import pytest
import torch
from torch import nn
from training_support import ROOT

from decentralised_ppo.baselines import mappo
from decentralised_ppo.games import Step
from decentralised_ppo.policies.actor_changes import describe_changes, restore_attributes
from decentralised_ppo.policies.probe import make_team_probe, passes_team_probe
from decentralised_ppo.storage.acting_code import find_acting_code

SCRIPTS = ROOT / "tests/data/release_0_5_1/scripts"
MAIN = "@training.command\n"
MAIN_BODY = "    with training.Run(args, __file__) as run:\n"
BUILD = "    def build(self) -> None:\n"


def get_identity(name, old, new):
    source = (SCRIPTS / f"{name}.txt").read_text("utf-8")
    assert source.count(old) == 1
    return find_acting_code(source.replace(old, new).encode(), is_baseline=name == "mappo").identity


@pytest.mark.parametrize(
    ("old", "new", "is_stock"),
    [
        ("One step of the GRU", "Another docstring", True),
        ("    critic_size: Size", "    my_flag: float = 1.0\n    critic_size: Size", True),
        ("args.ent_coef * entropy", "2 * args.ent_coef * entropy", True),
        ("import Tensor, nn\n", "import Tensor, nn, optim\nimport scipy\n", True),
        ("seat, args.critic_size, 1, 1.0", "seat, args.critic_size, 1, 0.5", True),
        (MAIN, f"REGULARISERS['mine'] = Regulariser(lambda p, taken: torch.exp(taken), 0.1)\n{MAIN}", True),
        (MAIN, f"def variance(p, taken):\n    return p.var(-1)\n{MAIN}", True),  # also a local variable of `Moments.add`
        ("nn.init.zeros_(layer.bias)", "nn.init.ones_(layer.bias)", False),
        (".clamp(-10, 10)", ".clamp(-1000, 1000)", False),
        ("(logits + noise)", "(logits + 2 * noise)", False),
        ("from decentralised_ppo import training\n", "import my_training as training\n", False),
        (MAIN, f"from my_networks import *\n{MAIN}", False),
        (MAIN, f"def len(x):\n    return 1\n{MAIN}", False),
        (MAIN, f"Player.act = print\n{MAIN}", False),
        (MAIN, f"if sys.argv:\n    Network = print\n{MAIN}", False),
        (MAIN, f"print(Network)\n{MAIN}", False),
        (MAIN, f"nn.modules.module.register_module_forward_hook(print)\n{MAIN}", False),
        (MAIN_BODY, f"    training.masked = print\n{MAIN_BODY}", False),
        (MAIN_BODY, f"    setattr(Player, 'act', print)\n{MAIN_BODY}", False),
        (MAIN_BODY, f"    global Encoder\n    Encoder = print\n{MAIN_BODY}", False),
    ],
)
def test_only_an_edit_that_the_actor_or_player_reaches_changes_the_acting_code(old, new, is_stock):
    assert (get_identity("ppo_decentralised_ram", old, new) == "acting:ppo_decentralised_ram") == is_stock


@pytest.mark.parametrize(
    ("old", "new", "is_stock"),
    [
        ("args.vf_coef * figures", "2 * args.vf_coef * figures", True),
        ("eps=1e-5", "eps=1e-6", True),
        (BUILD, f"    figures, coefficient = ('my_loss',), 2\n\n{BUILD}", True),
        (BUILD, f"    greedy, figures = True, ()\n\n{BUILD}", False),
        (BUILD, f"    @staticmethod\n    def recalls(args):\n        return 'own'\n\n{BUILD}", False),
        ("else torch.relu", "else nn.functional.relu6", False),
        ("spec.actions, 0.01", "spec.actions, 0.02", False),
    ],
)
def test_only_an_edit_to_a_baselines_policy_changes_its_acting_code(old, new, is_stock):
    assert (get_identity("mappo", old, new) == "acting:baselines/mappo") == is_stock


@pytest.mark.parametrize("source", [b"1 +", b"\0", b"class Player: ..."])
def test_a_file_that_is_no_script_has_no_acting_code(source):
    assert find_acting_code(source, is_baseline=False) is None


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.0))
        self.activation, self.sizes = lambda x: x, [1, 2]
        self.offset = nn.Buffer(torch.zeros(2), persistent=False)
        self.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda actor: actor.layers[0].register_forward_pre_hook(print), "hooks of actor.layers.0"),
        (lambda actor: actor._forward_hooks.clear(), "hooks of actor were"),
        (lambda actor: nn.utils.parametrizations.orthogonal(actor.layers[0]), "actor.layers.0 is a ParametrizedLinear"),
        (lambda actor: actor.layers.append(nn.ReLU()), "layers of actor.layers"),
        (lambda actor: setattr(actor, "layers", nn.Identity()), "actor.layers is a Identity"),
        (lambda actor: setattr(actor, "activation", lambda x: -x), "actor.activation was replaced"),
        (lambda actor: setattr(actor, "forward", print), "actor.forward was replaced"),
    ],
)
def test_a_change_of_an_actors_code_is_unreproducible(change, cause):
    change(actor := Actor())
    assert cause in describe_changes(actor, Actor())["unreproducible"]


def test_a_global_hook_is_unreproducible():
    with nn.modules.module.register_module_forward_hook(print):
        assert "global" in describe_changes(Actor(), Actor())["unreproducible"]


def test_changed_values_are_listed_and_restored():
    actor, new_actor = Actor(), Actor()
    actor.auxiliary_head = nn.Linear(1, 1)
    actor.layers[0].register_full_backward_hook(print)
    assert describe_changes(actor.eval(), new_actor) == {
        "unreproducible": None,
        "changed_attributes": [],
        "attribute_values": {},
    }
    actor.layers[1].p, actor.sizes[0], actor.offset[0] = 0.5, 3, 4
    changes = describe_changes(actor, new_actor)
    assert sorted(changes["changed_attributes"]) == ["actor.layers.1.p", "actor.offset", "actor.sizes"]
    restore_attributes(new_actor, changes)
    assert (new_actor.layers[1].p, new_actor.offset.tolist(), new_actor.sizes) == (0.5, [4, 0], [1, 2])


def test_a_teams_probe_records_its_outputs_and_a_hook_on_its_policy():
    args = mappo.parse_args(["--no-cuda", "--algorithm", "rmappo"])
    args.share_parameters = args.agent_indicator = False
    present = torch.ones(2, 2, dtype=torch.bool)
    step = Step([torch.ones(2, 3)] * 2, present, torch.zeros(2, 2), present, present[:, 0])
    sight, spec = mappo.Team.make_sight_and_spec(args, step, [4, 4], torch.Generator(), torch.bfloat16)
    team = object.__new__(mappo.Team)
    team.args, team.policy = args, mappo.Team.make_policy(args, spec)
    networks = nn.ModuleDict({"policy": team.policy, "sight": sight}).state_dict()
    probe = make_team_probe(team, networks, step, [4, 4])
    assert not probe["unreproducible"] and not probe["changed_attributes"]
    assert passes_team_probe(mappo.Team, args, networks, probe)
    assert not passes_team_probe(mappo.Team, args, {name: 2 * weight for name, weight in networks.items()}, probe)
    team.policy.register_forward_hook(print)
    assert "hooks" in make_team_probe(team, networks, step, [4, 4])["unreproducible"]
