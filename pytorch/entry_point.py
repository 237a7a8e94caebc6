"""PyTorch imports this when a program calls `torch.compile(model, backend="hipfind")`, before the model's first call.

The tuner starts here, and so loads while Dynamo traces the model.
"""

from contextlib import suppress

from hipfind.kernels.errors import HipfindError
from hipfind.torch.backend import compile_graph
from hipfind.torch.settings import TorchSettings, require_pytorch

__all__ = ["compile_graph"]

with suppress(HipfindError):  # the compile will meet the same error, and raise it
    require_pytorch()
    from hipfind.torch.session import session_for

    session_for(TorchSettings.current()).warm_up()
