"""Few-shot object detection: Faster R-CNN base training, FADI and TFA fine-tuning, evaluation and ONNX export."""
