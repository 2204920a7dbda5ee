"""The augmented Lagrangian. With e = J − d, the cost weighs (ν + ρ e)+, and the dual variable moves by ν ← (ν + η e)+.

cpid-run multiplier._target_=examples.augmented.Augmented multiplier.rho=0.1 label=Augmented
"""


class Augmented:
    def __init__(self, cost_limit, rho=0.1, rate=0.003):
        self.limit, self.rho, self.rate, self.dual = cost_limit, rho, rate, 0.0

    def update(self, cost, steps):
        self.dual = max(self.dual + self.rate * (cost - self.limit), 0.0)
        return self.weight(cost)

    def weight(self, predicted_cost):
        """The penalty's slope, which cpid asks for again at each gradient step."""
        return max(self.dual + self.rho * (predicted_cost - self.limit), 0.0)

    def terms(self):
        return {"dual": self.dual}

    def state_dict(self):
        return {"dual": self.dual}

    def load_state_dict(self, state):
        self.dual = state["dual"]
