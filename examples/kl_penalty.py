"""A changed loss: PPO with a penalty in place of the clip, L = −mean(r A_λ) + c KL(π_k ‖ π).

cpid-run update._target_=examples.kl_penalty.KlPenalty update.strength=3 label=KL-penalty
"""


class KlPenalty:
    def __init__(self, strength=3.0):
        self.strength = strength

    def improve(self, update):
        for samples in update.minibatches():
            log_ratio = samples.log_ratio(update.policy)
            gain = (log_ratio.exp() * update.penalised(samples)).mean()
            self.penalty = self.strength * (log_ratio.expm1() - log_ratio).mean()
            update.descend(self.penalty - gain)

    def terms(self):
        return {"penalty": self.penalty}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass
