"""Ways in which models spell the load steps and store steps, with the steps that each should give."""

import torch
from torch import nn
from torch.nn import functional

silu, gelu, pad = functional.silu, functional.gelu, functional.pad


class Parts(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = list(functions)
        self.conv, self.wide = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.Conv2d(8, 16, 1)
        self.linear, self.up = nn.Linear(8, 8), nn.Linear(8, 16)
        self.norm, self.bare, self.group = nn.BatchNorm2d(8), nn.BatchNorm2d(8, affine=False), nn.GroupNorm(2, 8)
        self.scale, self.gate = nn.Parameter(torch.randn(8, 1, 1)), nn.Parameter(torch.randn(2, 8, 1, 1))
        for vector in (*self.norm.parameters(), *self.group.parameters(), self.norm.running_mean):
            nn.init.uniform_(vector, 0.5, 1.5)
        self.eval()

    def frozen_norm(self, x):
        """As torchvision's FrozenBatchNorm2d."""
        vectors = (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var)
        weight, bias, mean, variance = (each.reshape(1, -1, 1, 1) for each in vectors)
        scale = weight * (variance + 0.1).rsqrt()
        return x * scale + (bias - mean * scale)

    def forward(self, x):
        return [function(self, x) for function in self.functions]


def geglu(y, dim):
    plain, gate = y.chunk(2, dim)
    return plain * gelu(gate)


def swiglu(y, dim):
    gate, plain = y.chunk(2, dim)
    return silu(gate) * plain


def rows_of(x):
    return x.permute(0, 2, 3, 1)


SPELLINGS = {
    lambda m, x: m.conv(m.norm(x).relu()) * 0.2 + x: ["batchnorm relu > factor residual"],
    lambda m, x: m.wide(m.gate * x).mean((2, 3)): ["gate > bias statistics"],
    lambda m, x: geglu(m.up(rows_of(x)), -1): ["> bias glu"],
    lambda m, x: m.conv(pad(functional.leaky_relu(x, 0.3), [2, 0, 0, 1])): ["leaky_relu pad >"],
    lambda m, x: m.norm(m.conv(x).relu()) + x: ["> relu batchnorm residual"],
    lambda m, x: m.frozen_norm(m.conv(x)).relu(): ["> batchnorm relu"],
    lambda m, x: m.bare(m.conv(x)) / 4: ["> scale bias factor"],
    lambda m, x: m.conv(silu(x * m.scale + m.scale)): ["scale bias silu >"],
    lambda m, x: swiglu(m.wide(x), 1): ["> bias glu"],
    lambda m, x: functional.glu(m.wide(x), 1): ["> bias glu"],
    lambda m, x: m.scale * m.linear(rows_of(x)).permute(0, 3, 1, 2) + x: ["> bias scale residual"],
    lambda m, x: silu(m.group(m.conv(x))): ["> statistics"],
    lambda m, x: m.wide(silu(m.group(m.conv(x[:1])))): ["> statistics", "scale bias silu > bias"],
    lambda m, x: m.wide(m.norm(m.conv(x)).relu()): ["> batchnorm relu", "> bias"],
    lambda m, x: functional.max_pool2d(m.wide(x).relu(), 3, 2, ceil_mode=True): ["> bias relu max_pool"],
    # Near misses.
    lambda m, x: functional.max_pool2d(m.conv(x) + x, 2): ["> residual"],
    lambda m, x: m.conv(x.sin().relu()): [">"],  # Inductor's kernel for the sine also does the ReLU
    lambda m, x: m.conv(y := x.relu()).amax() + y: [">"],
    lambda m, x: m.conv(pad(x, [1, 0], value=1.0)): [">"],
    lambda m, x: m.conv(x * m.gate.sum(1, keepdim=True)): [">"],
    lambda m, x: 2 / m.conv(x).exp(): [">"],
    lambda m, x: torch.div(m.conv(x) * 64, 2, rounding_mode="floor") * 0: ["> factor"],
    lambda m, x: geglu(m.conv(x), 2): [">"],
    lambda m, x: m.conv(x).mean((1, 2)): [">"],
    lambda m, x: m.norm(m.conv(x) * m.scale): ["> scale"],
}
