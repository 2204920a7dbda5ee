"""νPI (Sohrabi et al. 2024). With e = J − d:  ξ ← ν ξ + (1 − ν) e,  λ ← (λ + K_I e + K_P Δξ)+.

cpid-run multiplier._target_=examples.nu_pi.NuPi multiplier.nu=0.5 label=νPI
"""


class NuPi:
    def __init__(self, cost_limit, kp=0.1, ki=0.003, nu=0.0):
        self.limit, self.kp, self.ki, self.nu = cost_limit, kp, ki, nu
        self.value = self.average = 0.0

    def update(self, cost, steps):
        error = cost - self.limit
        change = (1 - self.nu) * (error - self.average)
        self.average += change
        self.value = max(self.value + self.ki * error + self.kp * change, 0.0)
        return self.value

    def terms(self):
        return {"average_error": self.average}

    def state_dict(self):
        return {"value": self.value, "average": self.average}

    def load_state_dict(self, state):
        self.value, self.average = state["value"], state["average"]
