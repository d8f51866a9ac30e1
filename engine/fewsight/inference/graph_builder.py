"""Write an ONNX graph node by node."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

CONTRIB_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators.
_OPSET_VERSIONS = {"": 20, CONTRIB_DOMAIN: 1}  # ONNX Runtime 1.19 supports these.
_IR_VERSION = 9


class GraphBuilder:
    """Appends to `model` in place, so that only one copy of the weights is in memory."""

    def __init__(self) -> None:
        opsets = [onnx.helper.make_opsetid(*item) for item in _OPSET_VERSIONS.items()]
        self.model = onnx.helper.make_model(onnx.GraphProto(name="main"), ir_version=_IR_VERSION, opset_imports=opsets)

    def add_constant(self, value: ArrayLike) -> str:
        """Add an initializer, and return its name."""
        initializers = self.model.graph.initializer
        initializers.append(onnx.numpy_helper.from_array(np.asarray(value), f"constant_{len(initializers)}"))
        return initializers[-1].name

    def add_node(self, op_type: str, *inputs: str | ArrayLike, output_name: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return that output's name. An input is a value's name or a constant."""
        output_name = output_name or f"{op_type}_{len(self.model.graph.node)}"
        self._append_node(op_type, inputs, [output_name], attributes)
        return output_name

    def add_split(self, value: str, part_count: int, axis: int) -> list[str]:
        """Split `value` into equal parts, and return their names."""
        output_names = [f"{value}_part_{index}" for index in range(part_count)]
        self._append_node("Split", (value,), output_names, {"axis": axis, "num_outputs": part_count})
        return output_names

    def _append_node(
        self, op_type: str, inputs: tuple[str | ArrayLike, ...], output_names: list[str], attributes: dict[str, Any]
    ) -> None:
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        node = onnx.helper.make_node(op_type, input_names, output_names, name=output_names[0], **attributes)
        self.model.graph.node.append(node)
