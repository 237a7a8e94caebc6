"""Small models, and ways to compare what they compute."""

import copy
import os
import subprocess
import sys
import time

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import hipfind.torch
from hipfind.solvers.parse import parse_problem


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.pool = nn.MaxPool2d(3, 2, 1)
        for norm in (self.stem[1], self.body[1]):
            for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(vector, 0.5, 1.5)

    def forward(self, x):
        x = self.stem(x)
        y = self.body(x)
        y += x
        return self.pool(y.relu())


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm = nn.GroupNorm(2, 8)
        for vector in self.norm.parameters():
            nn.init.uniform_(vector, 0.5, 1.5)

    def forward(self, x):
        x = self.first(x)
        return (x + self.second(nn.functional.silu(self.norm(x)))) / 1.0


def halves(y):
    return y.chunk(2, 1)


class CrossStage(nn.Module):
    """As in YOLO: half of a result passes through residual layers, and is joined with what each of them gives."""

    def __init__(self, cut=halves, ending=lambda joined, parts: joined):
        super().__init__()
        self.cut, self.ending = cut, ending
        self.first, self.last = nn.Conv2d(8, 16, 1), nn.Conv2d(32, 8, 1)
        self.layers = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))

    def forward(self, x):
        parts = list(self.cut(self.first(x).relu()))
        for layer in self.layers:
            parts.append(parts[-1] + layer(parts[-1]).relu())
        return self.ending(self.last(torch.cat(parts, 1)), parts)


class Inception(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 16, 3, padding=1)
        self.pool, self.last = nn.MaxPool2d(3, 1, 1, ceil_mode=True), nn.Conv2d(32, 8, 1)

    def forward(self, x):
        return self.last(torch.cat([self.narrow(x).relu(), self.wide(x), self.pool(x)], 1))


class Feedforward(nn.Module):
    """A transformer's two Linear layers."""

    def __init__(self, activation=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), activation or nn.GELU(), nn.Dropout(), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.layers(x)


def image(*lengths):
    return torch.randn(lengths or (2, 4, 6, 10))


def step(model, x, run=None):
    """The output, every gradient and the buffers after one pass of a copy of the model."""
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    y = (run(model) if run else model)(x)
    y.backward(torch.linspace(-1, 1, y.numel()).view(y.shape).to(y.dtype))
    return [y.detach(), x.grad, *(each.grad for each in model.parameters() if each.grad is not None), *model.buffers()]


def assert_same(got, expected, tolerance=1e-4):
    """Values, relative to each tensor's largest, and strides."""
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        largest = float(theirs.detach().abs().max()) if theirs.numel() else 0.0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(largest, 1), check_stride=True)


def until(holds, timeout_s=240):
    """For what happens beside the job. The limit only ends a test that would hang."""
    deadline_s = time.monotonic() + timeout_s
    while not holds():
        assert time.monotonic() < deadline_s, hipfind.torch.report()
        time.sleep(0.01)


def hipfind_command(*args, **variables):
    command = [sys.executable, "-m", "hipfind.service.cli", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300)


def rows():
    return hipfind.torch.report().rows


def only_row():
    (row,) = rows()
    return row


def ran():
    """The problems that hipfind's kernels have run."""
    rows = hipfind.torch.report().rows
    return [parse_problem(row.network_config) for row in rows if row.ran != "pytorch" and row.calls]


def kinds():
    return {(problem.operation, problem.direction) for problem in ran()}
