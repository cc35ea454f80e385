"""A tower's matrices in 8-bit integers.

ONNX Runtime's own dynamic quantization takes one scale for a whole batch, so a text's score would depend on the other
texts. Here each token has its own scale, and so has each column of a weight. Only standard operators are used.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

# Without VNNI, x86 adds two products in 16 bits. 2 * 255 * 64 fits; full 8-bit weights would overflow in silence.
_WEIGHT_LEVELS = 64
_LEVELS, _ZERO_POINT = 127, 128
# A smaller table, such as that of segments, is not worth its rounding.
_LEAST_EMBEDDINGS = 1000


def rounded(matrix: NDArray[Any], axis: int, levels: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Integers within ±`levels`, and the scales that they are to be multiplied by.

    >>> rounded(np.array([[1.0, -0.25], [0.0, 0.0]]), 1, 4)[0].tolist()
    [[4, -1], [0, 0]]
    """
    scales = (np.abs(matrix).max(axis, keepdims=True).clip(1e-12) / levels).astype(np.float32)
    return np.rint(matrix / scales).astype(np.int8), scales


class _Rewriter:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._nodes: list[Any] = []
        self._quantized: dict[Any, tuple[Any, Any]] = {}  # Query, key and value read one input.
        self._zero_point, self._one = self._constant(np.uint8(_ZERO_POINT)), self._constant(np.float32(1))
        self._last_axis, self._step = self._constant(np.array([-1])), self._constant(np.float32(1 / _LEVELS))
        self._least = self._constant(np.float32(1e-12))

    def _constant(self, array: Any) -> Any:
        value = ir.val(f"int8_{len(self._graph.initializers)}", const_value=ir.tensor(np.asarray(array)))
        self._graph.register_initializer(value)
        return value

    def _op(self, name: str, *inputs: Any, **attributes: Any) -> Any:
        self._nodes.append(ir.node(name, inputs, attributes))
        return self._nodes[-1].outputs[0]

    def _tokens(self, values: Any) -> tuple[Any, Any]:
        """As unsigned integers, and each token's scale."""
        if values not in self._quantized:
            largest = self._op("ReduceMax", self._op("Abs", values), self._last_axis)
            scales = self._op("Add", self._op("Mul", largest, self._step), self._least)
            scaled = self._op("Mul", values, self._op("Reciprocal", scales))
            self._quantized[values] = self._op("QuantizeLinear", scaled, self._one, self._zero_point), scales
        return self._quantized[values]

    def product(self, values: Any, weight: NDArray[Any]) -> Any:
        tokens, token_scales = self._tokens(values)
        integers, scales = rounded(weight, 0, _WEIGHT_LEVELS)
        sums = self._op("MatMulInteger", tokens, self._constant(integers), self._zero_point)
        # ONNX Runtime fuses the cast and the columns' scales into the product, if they come in this form.
        column_scales = self._constant(scales[0])
        floats = self._op("Mul", self._op("Cast", sums, to=ir.DataType.FLOAT), column_scales)
        return self._op("Mul", floats, token_scales)

    def lookup(self, table: NDArray[Any], ids: Any) -> Any:
        integers, scales = (self._op("Gather", self._constant(part), ids) for part in rounded(table, 1, _LEVELS))
        return self._op("Mul", self._op("Cast", integers, to=ir.DataType.FLOAT), scales)

    def replace(self, node: Any, result: Any) -> None:
        self._graph.insert_before(node, self._nodes)
        node.outputs[0].replace_all_uses_with(result)
        self._nodes = []


def _matrix(value: Any) -> NDArray[Any] | None:
    constant = value.const_value
    is_matrix = constant is not None and len(constant.shape) == 2 and constant.dtype == ir.DataType.FLOAT
    return constant.numpy() if is_matrix else None


def quantize(model: Any, hidden: Any) -> None:
    """Change the nodes before the value `hidden`, which are the tower's. The head stays in fp32."""
    nodes, rewriter = list(model.graph), _Rewriter(model.graph)
    for node in nodes[: nodes.index(hidden.producer())]:
        if node.op_type == "MatMul" and (weight := _matrix(node.inputs[1])) is not None:
            rewriter.replace(node, rewriter.product(node.inputs[0], weight))
        takes_rows = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
        if takes_rows and (table := _matrix(node.inputs[0])) is not None and len(table) >= _LEAST_EMBEDDINGS:
            rewriter.replace(node, rewriter.lookup(table, node.inputs[1]))
    RemoveUnusedNodesPass()(model)
