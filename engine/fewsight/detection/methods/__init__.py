"""The built-in detection methods. Each module is a value of `find`, and defines one of two functions.

`create_detector(camera, *, is_still)` returns one stream's `Detector`. `select_model(*, is_still)` returns the path and
the `DetectorConfig` of an ONNX detector, which all streams share.
"""
