"""Few-shot, open-set object recognition in camera streams."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, so that a camera client or
# `fewsight --help` never loads Numba or ONNX Runtime.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
