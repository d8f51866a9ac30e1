"""Random weights of a small SigLIP, with the tensor names of the published checkpoint."""

import numpy as np

WIDTH, HIDDEN_WIDTH, PATCH_SIZE, IMAGE_SIZE, LAYER_COUNT = 128, 192, 8, 32, 2


def create_siglip_weights():
    layers = {"embeddings.patch_embedding": (WIDTH, 3, PATCH_SIZE, PATCH_SIZE), "head.attention.out_proj": (WIDTH,) * 2}
    norms = ["post_layernorm", "head.layernorm"]
    encoder_layers = [f"encoder.layers.{index}" for index in range(LAYER_COUNT)]
    for name in [*encoder_layers, "head"]:
        layers |= {f"{name}.mlp.fc1": (HIDDEN_WIDTH, WIDTH), f"{name}.mlp.fc2": (WIDTH, HIDDEN_WIDTH)}
    for name in encoder_layers:
        layers |= {f"{name}.self_attn.{role}_proj": (WIDTH, WIDTH) for role in ("q", "k", "v", "out")}
        norms += [f"{name}.layer_norm1", f"{name}.layer_norm2"]

    rng = np.random.default_rng(0)
    tensors = {
        "embeddings.position_embedding.weight": rng.normal(0, 0.3, ((IMAGE_SIZE // PATCH_SIZE) ** 2, WIDTH)),
        "head.probe": rng.normal(size=(1, 1, WIDTH)),
        "head.attention.in_proj_weight": rng.normal(0, WIDTH**-0.5, (3 * WIDTH, WIDTH)),
        "head.attention.in_proj_bias": rng.normal(0, 0.1, 3 * WIDTH),
    }
    for name, shape in layers.items():
        tensors[f"{name}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    for name in norms:
        tensors |= {f"{name}.weight": rng.uniform(0.5, 1.5, WIDTH), f"{name}.bias": rng.normal(0, 0.1, WIDTH)}
    return {f"vision_model.{name}": tensor.astype(np.float32) for name, tensor in tensors.items()}
