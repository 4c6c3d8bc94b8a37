"""Ordinary edits to the RAM script of release 0.5.1, each of which a fast path, a resume or an evaluation could ignore."""

type Replacement = tuple[str, str]


def insert_after(anchor: str, text: str) -> Replacement:
    return f"{anchor}\n", f"{anchor}\n{text}\n"


def edit_agent_init(text: str) -> Replacement:
    return insert_after("        self.schedule_memory: dict[str, Any] = {}", text)


def edit_actor_loss(text: str) -> Replacement:
    return insert_after("        loss = mean(policy_loss - args.ent_coef * entropy + regulariser_loss, chose)", text)


def edit_update(text: str) -> Replacement:
    return insert_after("        self.estimate_advantages()", text)


def edit_main_loop(text: str) -> Replacement:
    return insert_after("            learning_rate = args.learning_rate", text)


def log_metric(expression: str) -> Replacement:
    return '"xi": self.xi}', f'"xi": self.xi, "watched": {expression}}}'


FOR_EACH_AGENT = "            for agent in team.agents:\n                "
NETWORK_INIT = "        self.head = linear(size, outputs, gain, generator)"
PLAYER_INIT = "        self.actor = actor"

# Training must differ from the stock script's, and equal a run with no graph replay and no GRU kernel.
TRAINING_EDITS = {
    "annealed_args": [edit_main_loop("            args.ent_coef = 0.5 * update")],
    "tensor_from_list": [
        (
            "training.gradient_norm(self.critic_parameters)",
            "torch.tensor([p.grad.norm() for p in self.critic_parameters]).norm()",
        )
    ],
    "attribute_on_parameter": [
        edit_agent_init("        self.parameters[0].scale = 0.0"),
        edit_actor_loss("        loss = loss - self.parameters[0].scale * mean(entropy, chose)"),
        edit_main_loop(FOR_EACH_AGENT + "agent.parameters[0].scale = 0.5 * (update > 4)"),
    ],
    "computed_attribute_name": [
        edit_agent_init("        self.beta_0 = self.beta_1 = 0.0"),
        edit_actor_loss("        loss = loss - getattr(self, f'beta_{self.seat.number}') * mean(entropy, chose)"),
        edit_main_loop(FOR_EACH_AGENT + "agent.beta_0 = agent.beta_1 = 0.5 * (update > 4)"),
    ],
    "hook_on_recurrent_layer": [edit_agent_init("        self.actor.recurrent.register_forward_hook(lambda m, i, o: o * 0)")],
    "dropout_raised_from_zero": [
        insert_after(NETWORK_INIT, "        self.dropout = nn.Dropout(0.0)"),
        ("self.recurrent(state)", "self.recurrent(self.dropout(state))"),
        edit_main_loop(FOR_EACH_AGENT + "agent.actor.dropout.p = 0.1 * update"),
    ],
    "side_output_of_unroll": [
        insert_after(NETWORK_INIT, "        self.penalty = torch.zeros(())"),
        insert_after(
            "            outputs.append(torch.tanh(state))", "        self.penalty = torch.stack(states).square().mean()"
        ),
        edit_actor_loss(
            "        loss = loss + 10 * self.actor.penalty\n        self.actor.penalty = self.actor.penalty.detach()"
        ),
    ],
    "python_float": [
        edit_agent_init("        self.beta = 0.0"),
        edit_actor_loss("        loss = loss - self.beta * mean(entropy, chose)"),
        edit_main_loop(FOR_EACH_AGENT + "agent.beta = 0.1 * update"),
    ],
    "layer_frozen_later": [edit_main_loop(FOR_EACH_AGENT + "agent.actor.encoder.requires_grad_(update < 4)")],
}
# A run that is stopped and resumed must give the logs of an unbroken one.
RESUME_EDITS = {
    "lr_scheduler": [
        edit_agent_init("        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.adam, 0.5)"),
        ('self.adam.param_groups[0]["lr"].fill_(learning_rate)', "self.scheduler.step()"),
        log_metric('float(self.adam.param_groups[0]["lr"])'),
    ],
    "attribute_set_later": [edit_update("        self.count = getattr(self, 'count', 0) + 1"), log_metric("self.count")],
    "list_of_modules": [
        edit_agent_init("        self.ensemble = [linear(1, 1, 1.0, self.generator)]"),
        edit_update("        self.ensemble[0].bias.data += 1"),
        log_metric("self.ensemble[0].bias.detach()[0]"),
    ],
    "object_of_a_library": [
        insert_after("from torch import Tensor, nn", "from gymnasium.wrappers.utils import RunningMeanStd"),
        edit_agent_init("        self.statistics = RunningMeanStd()"),
        edit_update("        self.statistics.update(buffer.rewards.flatten().cpu().numpy())"),
        log_metric("self.statistics.count"),
    ],
    "same_name_on_agent_and_player": [
        insert_after(PLAYER_INIT, "        self.steps = 0"),
        edit_agent_init("        self.steps = 0"),
        edit_update("        self.steps += 1\n        self.player.steps += args.num_steps"),
        log_metric("self.player.steps"),
    ],
    "frozen_once": [
        edit_main_loop(FOR_EACH_AGENT + "if update == 2:\n                    agent.actor.encoder.requires_grad_(False)"),
        log_metric("float(self.actor.encoder.linear.weight.requires_grad)"),
    ],
    "module_made_later": [
        edit_agent_init("        self.teacher = None"),
        edit_update("        self.teacher = self.teacher or linear(1, 1, 1.0, self.generator)"),
        log_metric("self.teacher.weight.detach().sum()"),
    ],
}
# Evaluation must play this code or refuse, although the edit shows only after step 8.
EVALUATION_EDITS = {
    "late_change_in_player": [
        insert_after(PLAYER_INIT, "        self.age = torch.zeros(num_games)"),
        (
            "        obs = training.stacked(self.obs, view.frame, view.keep)",
            "        self.age.copy_(self.age * view.keep + 1)\n"
            "        obs = training.stacked(self.obs, view.frame * (self.age <= 8)[:, None], view.keep)",
        ),
    ],
}
