"""Recording a PyTorch model's workload. It needs PyTorch, and its code is in `hipfind.torch.recorder`."""

from hipfind.torch.recorder.models import LeftOutWarning, record_fused_workload, record_workload
from hipfind.torch.recorder.recorder import Recorder

__all__ = ["LeftOutWarning", "Recorder", "record_fused_workload", "record_workload"]
