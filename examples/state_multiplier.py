"""A multiplier for each state, after Ma et al. (2021), "Feasible Actor-Critic": the limit holds from every state.

With e(s) = V_C(s) / d_V − 1, a network I(s) ascends mean[I(s) e(s)], and λ(s) = (I(s) + K_P e(s))+, whose second term
damps the oscillation of the first. PPO steps on (A − λ(s) A_C) / (1 + λ(s)).

cpid-run algo=ppo update._target_=examples.state_multiplier.StateMultiplier label=State-multiplier
"""

import torch
from torch import nn


class StateMultiplier:
    def __init__(self, learning_rate=0.003, kp=1.0, clip=0.2):
        self.learning_rate, self.kp, self.clip, self.network = learning_rate, kp, clip, None

    def create_network(self, input_size):
        self.network = nn.Sequential(nn.Linear(input_size, 32), nn.Tanh(), nn.Linear(32, 1), nn.Softplus())
        self.optimizer = torch.optim.Adam(self.network.parameters(), self.learning_rate)

    def improve(self, update):
        rollout = update.rollout
        if self.network is None:
            self.create_network(rollout.observations.shape[-1])
        errors = torch.zeros_like(rollout.rewards)
        if update.episode_length:
            # The discounted cost of an episode that spends its limit evenly.
            discount, length = update.discount, update.episode_length
            value_limit = update.limits[0] * ((1 - discount**length) / ((1 - discount) * length) if discount < 1 else 1)
            errors = rollout.values[..., 1] / value_limit - 1
            self.optimizer.zero_grad()
            (-self.network(rollout.observations)[..., 0] * errors)[rollout.is_valid].mean().backward()
            self.optimizer.step()
        with torch.no_grad():
            self.multipliers = (self.network(rollout.observations)[..., 0] + self.kp * errors).flatten().relu()
        # cpid standardizes only the reward's advantage.
        cost_scale = update.samples.advantages[1].std() + 1e-8
        for samples in update.minibatches():
            multipliers, ratio = self.multipliers[samples.indices], samples.log_ratio(update.policy).exp()
            advantage = (samples.advantages[0] - multipliers * samples.advantages[1] / cost_scale) / (1 + multipliers)
            clipped_ratio = ratio.clamp(1 - self.clip, 1 + self.clip)
            update.descend(-torch.minimum(ratio * advantage, clipped_ratio * advantage).mean())

    def terms(self):
        return {"mean_multiplier": self.multipliers.mean()}

    def state_dict(self):
        if self.network is None:
            return {}
        return {"network": dict(self.network.state_dict()), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        if state:
            self.create_network(state["network"]["0.weight"].shape[1])
            self.network.load_state_dict(state["network"])
            self.optimizer.load_state_dict(state["optimizer"])
