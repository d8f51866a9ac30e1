"""Generate the ONNX graph, without weights, from which the engine builds its presets without PyTorch.

Run `python -m fewsight_export.export.template` after changing the default backbone.
"""

import onnx
import timm

from fewsight.inference.presets import TEMPLATE_PATH
from fewsight_export.export.backbones import DEFAULT_TIMM_NAME
from fewsight_export.export.tracing import trace_backbone

_EXAMPLE_SIZE = (224, 224)


def create_template() -> onnx.ModelProto:
    module = timm.create_model(DEFAULT_TIMM_NAME, num_classes=0).eval()
    template = trace_backbone(module, _EXAMPLE_SIZE, as_template=True)
    for initializer in template.graph.initializer:
        initializer.ClearField("raw_data")
    del template.graph.value_info[:]
    return template


if __name__ == "__main__":
    onnx.save(create_template(), TEMPLATE_PATH)
