"""The training step that test_graph.py captures. A graph's first check visits every global of this module, so it has few."""

import itertools
import random
import types
from collections import deque

import numpy as np
import torch
from torch import nn

SCALE = {"now": 1.0}
settings = types.ModuleType("settings")


class ScaleGradient(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ScaleGradient.factor


class Learner:
    """A small training step. `edit` is given the learner and its input, and returns the network's input."""

    weight = 1.0

    def __init__(self, edit):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        SCALE["now"] = settings.scale = Learner.weight = ScaleGradient.factor = 1.0
        self.edit, self.network, self.norm = edit, nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.adam = torch.optim.Adam(self.network.parameters(), torch.tensor(0.1), fused=True)
        self.count, self.recent, self.ticks, self.table = 0, deque([0], maxlen=1), itertools.count(), np.ones(3, np.float32)
        self.scale, self.tensor, self.log = 1.0, torch.ones(3), [].append
        self.kept_gradients = []

    def step(self, x):
        loss = ScaleGradient.apply(self.network(self.edit(self, x))).square().mean()
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        return {"loss": loss.detach(), "rows": len(x)}
