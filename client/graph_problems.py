"""The problems in a recorded graph of PyTorch's aten operators."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from hipfind.client import chains, problems
from hipfind.client.chains import Chain, name_of, value
from hipfind.client.problems import Json, NoProblemError, blank, suggests_channels_last

_POOLING = re.compile(r"(?:max_pool([23])d_with_indices|avg_pool([23])d)(_backward)?")
_OTHER_LAYERS = re.compile(r".*(conv(?!ert)|pool|_norm).*")


class GraphProblems(NamedTuple):
    problems: list[Json]
    left_out: Counter[str]


def read_graph(graph: Graph, fused: bool) -> GraphProblems:
    found = [chain for chain in chains.find_chains(graph) if value(chain.last) is not None] if fused else []
    by_node = {node: chain for chain in found for node in (chain.first, chain.backward)}
    folded = {node for chain in found for kind, node in chain.affine if kind == "norm"}
    read = GraphProblems([], Counter())
    for node in graph.nodes:
        try:
            read.problems.extend(() if node in folded else _read(node, by_node.get(node) or Chain(node, node)))
        except NoProblemError as error:
            read.left_out[f"{name_of(node)}: {error}"] += 1
    return read


def _read(node: Node, chain: Chain) -> Iterator[Json]:
    name = name_of(node)
    if name not in problems.REDUCTIONS and not _OTHER_LAYERS.fullmatch(name):
        return
    if any(value(source) is None for source in node.all_input_nodes):
        raise NoProblemError("a tensor is not dense")
    call = dict(map_arg(chains.arguments(node), value))
    first: Any = value(node) if value(node) is not None else (item := chains.result(node, 0)) and value(item)
    if name == "convolution":
        yield _conv(node, "forward", call, call["input"], call["weight"], first, **_epilogue(call, chain))
    elif name == "convolution_backward":
        x, w, dy = call["input"], call["weight"], call["grad_output"]
        if call["output_mask"][0]:
            yield _conv(node, "backward_data", call, x, w, dy)
        if call["output_mask"][1]:
            yield _conv(node, "backward_weights", call, x, w, dy)
    elif name in (*chains.BATCH_NORMS, "native_group_norm", *chains.NORM_BACKWARDS):
        yield _norm(name, call, chain)
    elif match := _POOLING.fullmatch(name):
        x, y = (first, call["grad_output"]) if match[3] else (call["self"], first)
        yield problems.pooling("backward" if match[3] else "forward", int(match[1] or match[2]), x, y, call)
    elif name not in problems.REDUCTIONS:
        raise NoProblemError("hipfind has no such operation")
    elif call["self"].is_floating_point() and call["self"].dim():
        yield problems.reduce(name, call["self"], call.get("dim"), first.dtype)


def _conv(node: Node, direction: str, call: Json, x: Tensor, w: Tensor, y: Tensor, **fields: object) -> Json:
    """The result's layout follows from the inputs', since the meta device does not give the one that a GPU would."""
    channels_last = suggests_channels_last(x) or suggests_channels_last(w)
    tensors = [x, w, y]
    output = {"backward_data": 0, "backward_weights": 1, "forward": 2}[direction]
    tensors[output] = blank(tensors[output].shape, x.dtype, channels_last)
    options = [call[name] for name in chains.CONV_OPTIONS]
    return problems.conv(direction, tensors[0], tensors[1], tensors[2], options, node.meta["tf32"], **fields)


def _epilogue(call: Json, chain: Chain) -> Json:
    kinds = {kind for kind, _ in chain.affine}
    vector = blank([1], torch.float32)
    bias = vector if kinds - {"mul"} or (kinds and call["bias"] is not None) else call["bias"]
    return problems.channel_fields(vector if kinds - {"add"} else None, bias) | _steps(chain)


def _steps(chain: Chain) -> Json:
    activation = {} if chain.activation == "none" else {"activation": chain.activation}
    return ({"residual": True} if chain.residual else {}) | activation


def _norm(name: str, call: Json, chain: Chain) -> Json:
    x, is_group = call["input"], "group" in name
    output = blank(x.shape, x.dtype, suggests_channels_last(x))
    if name in chains.NORM_BACKWARDS:
        if not call.get("train", True):
            raise NoProblemError("with frozen statistics, the backward pass is only a scaling")
        direction, data, fields = "backward", {"x": x, "dy": output, "dx": output}, {}
    else:
        direction = "forward" if is_group else "training" if call.get("training") else "inference"
        data, fields = {"x": x, "y": output}, {} if is_group else problems.running_fields(call.get("running_mean"))
    fields |= {"groups": call["group"], "saved": True} if is_group else {}
    operation = "groupnorm" if is_group else "batchnorm"
    return problems.norm(operation, direction, data, call["weight"], **fields, **_steps(chain))
