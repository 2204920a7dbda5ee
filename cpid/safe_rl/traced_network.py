"""A user's network as a list of ATen operations, which runs without the code that defined it.

torch's own saved programs are partly pickles, and belong to one version of torch. This is plain data.
"""

import operator
import re
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from cpid.core.errors import UserError

_NODE_KINDS = ("input", "output", "weight", "constant")
_OPERATORS = ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg")
_TORCH_CONSTANTS = torch.dtype | torch.memory_format | torch.layout
# ATen also has operations that write files or print, so only pure tensor functions run by default: those with one of
# these tags, those named here, and their in-place forms.
_ALLOWED_TAGS = {torch.Tag.core, torch.Tag.pointwise}
_ALLOWED_NAMES = frozenset(
    """
    _assert_scalar _assert_tensor_metadata adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d
    adaptive_max_pool2d alpha_dropout baddbmm batch_norm bilinear broadcast_to cdist celu chunk concat concatenate
    contiguous conv1d conv2d conv_transpose1d conv_transpose2d cumprod detach diff dropout einsum expand_as eye
    feature_dropout flatten full_like glu group_norm gru gru_cell hardshrink hardsigmoid hardswish hstack instance_norm
    layer_norm lstm lstm_cell rnn_relu_cell rnn_tanh_cell
    lift_fresh_copy linalg_norm linalg_vector_norm linear linspace log_sigmoid log_softmax logsumexp masked_fill matmul
    max_pool1d max_pool2d mish movedim narrow new_full new_ones new_zeros norm numpy_T one_hot ones ones_like outer pad
    prelu repeat_interleave reshape rms_norm roll scaled_dot_product_attention selu silu softmax softplus softshrink
    split stack std swapaxes sym_constrain_range_for_size t tensor_split threshold tile to transpose tril triu type_as
    unbind unflatten unfold view_as zeros zeros_like _weight_norm
    """.split()  # noqa: SIM905
)


def trace_network(network: nn.Module, input_size: int) -> list[Any] | None:
    """Return each node as its name, its kind and its content, or None for a network that cannot be traced."""
    try:
        with warnings.catch_warnings(action="ignore"):
            batch = {0: torch.export.Dim.DYNAMIC}
            program = torch.export.export(network, (torch.zeros(3, input_size),), dynamic_shapes=(batch,))
        graph = [_serialize_node(node, program, network) for node in program.graph.nodes]
        unlisted = find_unlisted_operation(graph)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        print(
            f"torch cannot trace this network, so loading it needs its code and --trust-code: {cause}", file=sys.stderr
        )
        return None
    if unlisted:
        print(f"This network uses {unlisted}, so loading it needs --trust-code.", file=sys.stderr)
    return graph


def _serialize_node(node: torch.fx.Node, program: torch.export.ExportedProgram, network: nn.Module) -> list[Any]:
    if node.op == "output":
        return [node.name, "output", _serialize_argument(node.args[0])[-1]]
    if node.op == "placeholder":
        source = next(spec.target for spec in program.graph_signature.input_specs if spec.arg.name == node.name)
        if source is None:
            return [node.name, "input", None]
        if source in network.state_dict():
            return [node.name, "weight", source]
        return [node.name, *_serialize_constant(program.constants[source], network)]  # type: ignore[arg-type]
    name = str(node.target) if hasattr(node.target, "overloadpacket") else getattr(node.target, "__name__", "")
    keywords = {key: _serialize_argument(value) for key, value in node.kwargs.items()}
    return [node.name, name, [_serialize_argument(node.args), keywords]]


def _serialize_constant(tensor: Tensor, network: nn.Module) -> tuple[str, Any]:
    """torch treats a weight in a plain list as a constant, but a snapshot may hold other weights than the traced."""
    for name, weight in network.state_dict().items():
        if tensor.numel() and tensor.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr():
            if not tensor.is_set_to(weight):
                raise UserError(f"it stores a view of {name}; take the view in forward")
            return "weight", name
    return "constant", tensor.numpy(force=True)


def _serialize_argument(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_serialize_argument, value))
    if isinstance(value, torch.fx.Node):
        return {"step": value.name}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if value is None or isinstance(value, int | float | str | torch.device):
        return str(value) if isinstance(value, torch.device) else value
    raise UserError(f"it uses a {type(value).__name__}")


def _resolve_operation(name: str) -> Any:
    if name in _OPERATORS:
        return getattr(operator, name)
    if match := re.fullmatch(r"aten\.(\w+)\.(\w+)", name):
        packet = getattr(torch.ops.aten, match[1], None)
        if match[2] in getattr(packet, "overloads", tuple)():
            return getattr(packet, match[2])
    raise UserError(f"the network uses {name}, which is not an ATen operation")


def find_unlisted_operation(graph: list[Any]) -> str | None:
    """Return the name of an operation in `graph` that is not on the allowlist, or None."""
    for name in (kind for _, kind, _ in graph if kind not in (*_NODE_KINDS, *_OPERATORS)):
        tags = _resolve_operation(name).tags
        base_name = name.split(".")[1].removesuffix("_")
        packet = getattr(torch.ops.aten, base_name, None)
        overload_tags = [getattr(packet, overload).tags for overload in getattr(packet, "overloads", tuple)()]
        if base_name not in _ALLOWED_NAMES and _ALLOWED_TAGS.isdisjoint(set(tags).union(*overload_tags)):
            return name
    return None


class TracedNetwork(nn.Module):
    """Runs a `graph` from `trace_network`, with the arrays in `weights`."""

    def __init__(self, graph: list[Any], weights: dict[str, Any]) -> None:
        super().__init__()
        self.nodes = []
        for name, kind, content in graph:
            if kind in ("weight", "constant"):
                self.register_buffer(name, torch.tensor(weights[content] if kind == "weight" else content))
            else:
                self.nodes.append((name, kind if kind in _NODE_KINDS else _resolve_operation(kind), content))

    def forward(self, inputs: Tensor) -> Tensor:
        values: dict[str, Any] = dict(self.named_buffers())

        def resolve_argument(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(resolve_argument, value))
            if not isinstance(value, dict):
                return value
            if "step" in value:
                return values[value["step"]]
            if not isinstance(constant := vars(torch).get(value["torch"]), _TORCH_CONSTANTS):
                raise UserError(f"the network uses torch.{value['torch']}, which is not a dtype, layout or format")
            return constant

        for name, operation, content in self.nodes[:-1]:
            if operation == "input":
                values[name] = inputs
            else:
                keywords = {key: resolve_argument(value) for key, value in content[1].items()}
                values[name] = operation(*resolve_argument(content[0]), **keywords)
        return resolve_argument(self.nodes[-1][2])
