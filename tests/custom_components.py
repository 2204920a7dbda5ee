"""Components such as users write."""

from collections import deque

import torch
from torch import nn


class StatelessMultiplier:
    """The least that a multiplier rule needs."""

    def __init__(self, cost_limit, gain=1.0):
        self.limit, self.gain = cost_limit, gain

    def update(self, cost, steps):
        return self.gain * max(cost - self.limit, 0)


class MovingAverageMultiplier(StatelessMultiplier):
    """Its state is no plain JSON, and it has terms only once it has been updated."""

    def __init__(self, cost_limit):
        super().__init__(cost_limit)
        self.state = {"costs": deque(maxlen=3), 7: (torch.zeros(()),)}

    def update(self, cost, steps):
        self.state["costs"].append(cost)
        self.state[7] = (self.state[7][0] + torch.rand(()),)
        self.mean = sum(self.state["costs"]) / len(self.state["costs"])
        return super().update(self.mean, steps) + self.state[7][0]

    def terms(self):
        return {"window_mean": self.mean}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class GatedNetwork(nn.Module):
    def __init__(self, inputs, outputs, width=8):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 2 * width), nn.Linear(width, outputs)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.5)

    def forward(self, observations):
        return self.last(self.dropout(self.norm(nn.functional.glu(self.first(observations)))))


class FileLogger:
    """A logger that fails at its `fail_at_row`-th row."""

    def __init__(self, run, fail_at_row=10**9):
        self.path, self.remaining_rows = run.folder / "rows.txt", fail_at_row

    def log(self, step, values):
        if not (remaining_rows := self.remaining_rows - 1):
            raise ConnectionError("the dashboard is gone")
        self.remaining_rows = remaining_rows
        with self.path.open("a") as file:
            print(step, values["lambda"], file=file)


class GruNetwork(nn.Module):
    recurrent_state_size = 6

    def __init__(self, inputs, outputs, returns_state=True):
        super().__init__()
        self.cell, self.head, self.returns_state = nn.GRUCell(inputs, 6), nn.Linear(6, outputs), returns_state

    def forward(self, inputs, states):
        states = self.cell(inputs, states)
        return (self.head(states), states) if self.returns_state else self.head(states)
