"""Build the ONNX graph of a SigLIP 2 vision tower from its weights (Tschannen et al., 2025, arXiv:2502.14786)."""

import math
from pathlib import Path

import numpy as np
import onnx
from safetensors import safe_open

from fewsight.core.typing import Float32Array
from fewsight.inference.graph_builder import CONTRIB_DOMAIN, GraphBuilder
from fewsight.inference.metadata import INPUT_NAME, OUTPUT_NAME, ModelMetadata
from fewsight.inference.quantization import add_int8_linear

TENSOR_PREFIX = "vision_model."
_HEAD_DIM = 64  # The shapes of the weights give every other dimension.
_LAYER_NORM_EPSILON = 1e-6
_HALF_PIXEL_RANGE = 127.5  # The network takes pixels from -1 to 1.


def build_siglip(weights_path: Path, origin: str, *, is_quantized: bool) -> onnx.ModelProto:
    """Return a self-describing model whose embeddings are the `pooler_output` of transformers' SiglipVisionModel.

    Args:
        weights_path: A safetensors file with the `vision_model.*` tensors, in any floating-point type.
        origin: The backbone's name, for the metadata.
        is_quantized: Whether the encoder runs in int8, for a CPU. The batch size is then fixed at 1, because a larger
            batch is no faster. Otherwise the graph is float32, with a dynamic batch size.
    """
    return _SiglipBuilder(weights_path, is_quantized).build_model(origin)


class _SiglipBuilder(GraphBuilder):
    """Between layers, the tokens of all images have shape (image_count * token_count, width)."""

    def __init__(self, weights_path: Path, is_quantized: bool) -> None:
        super().__init__()
        self._weights_path, self._is_quantized = weights_path, is_quantized
        self._positions = self._read_tensor("embeddings.position_embedding.weight")
        self._token_count, self._width = self._positions.shape
        self._head_count = self._width // _HEAD_DIM

    def build_model(self, origin: str) -> onnx.ModelProto:
        with safe_open(self._weights_path, "numpy") as file:
            layer_count = sum(name.startswith(TENSOR_PREFIX) and "layer_norm1.bias" in name for name in file.keys())  # noqa: SIM118
        tokens, image_size = self._add_patch_embedding()
        for index in range(layer_count):
            tokens = self._add_encoder_layer(tokens, f"encoder.layers.{index}")
        pooled = self._add_attention_pooling(self._add_layer_norm(tokens, "post_layernorm"))
        update = self._add_mlp(self._add_layer_norm(pooled, "head.layernorm"), "head.mlp", is_quantized=False)
        self.add_node("Add", pooled, update, output_name=OUTPUT_NAME)

        batch_size = 1 if self._is_quantized else "batch"
        graph, describe_tensor = self.model.graph, onnx.helper.make_tensor_value_info
        graph.input.append(describe_tensor(INPUT_NAME, onnx.TensorProto.UINT8, [batch_size, image_size, image_size, 3]))
        graph.output.append(describe_tensor(OUTPUT_NAME, onnx.TensorProto.FLOAT, [batch_size, self._width]))
        onnx.helper.set_model_props(self.model, ModelMetadata(image_size, image_size, origin).to_metadata())
        return self.model

    def _read_tensor(self, name: str) -> Float32Array:
        # Opened for each tensor, because the pages of a mapped file count as the process's memory.
        with safe_open(self._weights_path, "numpy") as file:
            return file.get_tensor(TENSOR_PREFIX + name).astype(np.float32, copy=False)

    def _read_parameters(self, name: str) -> tuple[Float32Array, Float32Array]:
        return self._read_tensor(f"{name}.weight"), self._read_tensor(f"{name}.bias")

    def _add_linear(self, values: str, weights: Float32Array, bias: Float32Array, *, is_quantized: bool) -> str:
        if is_quantized:
            return add_int8_linear(self, values, self._token_count, weights, bias)
        return self.add_node("Add", self.add_node("MatMul", values, weights.T), bias)

    def _add_layer_norm(self, values: str, name: str) -> str:
        return self.add_node("LayerNormalization", values, *self._read_parameters(name), epsilon=_LAYER_NORM_EPSILON)

    def _add_mlp(self, values: str, name: str, *, is_quantized: bool) -> str:
        hidden = self._add_linear(values, *self._read_parameters(f"{name}.fc1"), is_quantized=is_quantized)
        hidden = self.add_node("Gelu", hidden, approximate="tanh")
        return self._add_linear(hidden, *self._read_parameters(f"{name}.fc2"), is_quantized=is_quantized)

    def _add_patch_embedding(self) -> tuple[str, int]:
        """Return the tokens, and the side of the input image in pixels."""
        kernel, bias = self._read_parameters("embeddings.patch_embedding")
        patch_size, grid_size = kernel.shape[-1], math.isqrt(self._token_count)
        pixels = self.add_node("Cast", INPUT_NAME, to=onnx.TensorProto.FLOAT)
        pixels = self.add_node("Sub", self.add_node("Mul", pixels, np.float32(1 / _HALF_PIXEL_RANGE)), np.float32(1))
        patch_rows = self.add_node("Reshape", pixels, [-1, patch_size, grid_size, patch_size * 3])
        patches = self.add_node("Transpose", patch_rows, perm=[0, 2, 1, 3])
        patches = self.add_node("Reshape", patches, [-1, self._token_count, patch_size**2 * 3])
        weights = kernel.transpose(0, 2, 3, 1).reshape(self._width, -1)
        tokens = self._add_linear(patches, weights, bias + self._positions, is_quantized=False)
        return self.add_node("Reshape", tokens, [-1, self._width]), patch_size * grid_size

    def _add_encoder_layer(self, tokens: str, name: str) -> str:
        update = self._add_self_attention(self._add_layer_norm(tokens, f"{name}.layer_norm1"), f"{name}.self_attn")
        tokens = self.add_node("Add", tokens, update)
        normalized = self._add_layer_norm(tokens, f"{name}.layer_norm2")
        return self.add_node("Add", tokens, self._add_mlp(normalized, f"{name}.mlp", is_quantized=self._is_quantized))

    def _add_self_attention(self, tokens: str, name: str) -> str:
        weights, biases = zip(*(self._read_parameters(f"{name}.{role}_proj") for role in "qkv"), strict=True)
        packed = self._add_linear(tokens, np.vstack(weights), np.hstack(biases), is_quantized=self._is_quantized)
        packed = self.add_node("Reshape", packed, [-1, self._token_count, 3 * self._width])
        attended = self.add_node(
            "MultiHeadAttention", *self.add_split(packed, 3, axis=2), num_heads=self._head_count, domain=CONTRIB_DOMAIN
        )
        attended = self.add_node("Reshape", attended, [-1, self._width])
        return self._add_linear(attended, *self._read_parameters(f"{name}.out_proj"), is_quantized=self._is_quantized)

    def _add_attention_pooling(self, tokens: str) -> str:
        """Attend to the tokens with a learned query. Returns shape (image_count, width).

        The query is constant, so it is folded into the key projection, and the value projection runs after the
        weighted average. Neither is then computed for each token. The softmax cancels the keys' bias.
        """
        name, by_head = "head.attention", (self._head_count, _HEAD_DIM, self._width)
        query_weights, key_weights, value_weights = np.split(self._read_tensor(f"{name}.in_proj_weight"), 3)
        query_bias, _, value_bias = np.split(self._read_tensor(f"{name}.in_proj_bias"), 3)
        query = (query_weights * self._read_tensor("head.probe").ravel()).sum(axis=1) + query_bias
        score_weights = (query[:, None] * key_weights).reshape(by_head).sum(axis=1) / np.float32(math.sqrt(_HEAD_DIM))

        tokens = self.add_node("Reshape", tokens, [-1, self._token_count, self._width])
        scores = self.add_node("Transpose", self.add_node("MatMul", tokens, score_weights.T), perm=[0, 2, 1])
        averages = self.add_node("MatMul", self.add_node("Softmax", scores), tokens)
        averages = self.add_node("Transpose", averages, perm=[1, 0, 2])  # (head_count, image_count, width)
        values = self.add_node("MatMul", averages, value_weights.reshape(by_head).transpose(0, 2, 1))
        values = self.add_node("Reshape", self.add_node("Transpose", values, perm=[1, 0, 2]), [-1, self._width])
        values = self.add_node("Add", values, value_bias)
        return self._add_linear(values, *self._read_parameters(f"{name}.out_proj"), is_quantized=False)
