"""What a solver passes to a kernel that includes conv/epilogue.h."""

from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params

__all__ = ["epilogue_args", "epilogue_params"]
