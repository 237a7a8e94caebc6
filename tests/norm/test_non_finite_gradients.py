"""Both norms' fused backward passes against PyTorch, where the gradient has infinities and NaNs."""

import numpy as np
import pytest

from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import solver_for
from support.norm_cases import run

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
F = torch.nn.functional
LENGTHS = (2, 6, 3, 4)


def activated(activation, x):
    return F.gelu(x, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(x)


@pytest.mark.parametrize(
    ("operation", "activation"),
    [*(("batchnorm", each) for each in ACTIVATIONS[1:]), ("groupnorm", "relu"), ("groupnorm", "hardswish")],
)
def test_gradients_are_finite_where_pytorchs_are(operation, activation):
    torch.manual_seed(0)
    x, dy, scale = torch.randn(LENGTHS), torch.randn(LENGTHS), torch.full((6,), 0.5)
    bias = torch.tensor([-6.0, -6, 9, 9, 0, 0])  # below every activation's kinks, above them, and between
    dy[0, :4, 1, 1], dy[1, :4:2, 2, 0] = torch.inf, torch.nan
    leaves = [each.clone().requires_grad_() for each in (x, scale, bias)]
    if operation == "batchnorm":
        y, mean, inverse = torch.native_batch_norm(*leaves, None, None, True, 0.1, 1e-5)
    else:
        y, mean, inverse = torch.native_group_norm(*leaves, 2, 6, 12, 3, 1e-5)
    activated(activation, y).backward(dy)

    fields = {"operation": operation, "direction": "backward", "saved": True, "activation": activation}
    groups = {"groups": 3} if operation == "groupnorm" else {}
    problem = parse_problem(fields | groups | {"x": {"lengths": LENGTHS, "dtype": "fp32"}})
    given = {"x": x, "dy": dy, "scale": scale, "bias": bias, "saved_mean": mean, "saved_inv_variance": inverse}
    solver = solver_for(problem, f"{operation}_direct_static")
    got = run(problem, solver, **{name: each.detach().numpy() for name, each in given.items()})
    for name, leaf in zip(("dx", "dscale", "dbias"), leaves, strict=True):
        ours, theirs = (np.where(np.isfinite(each), each, np.nan) for each in (got[name], leaf.grad.numpy()))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=name)
    assert np.isfinite(got["dx"][:, :2]).all() == (activation in ("relu", "relu6", "hardswish"))
