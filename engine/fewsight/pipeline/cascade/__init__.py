"""Run an expensive model, the refiner, on a few crops of each object, after the embedder has gated and tracked it.

`key_crops` selects those crops, and `verdicts` replaces the tracks' predictions by the refined ones. The selection
never reads the refiner's outputs, so the refiner can process several frames of one stream concurrently without
changing the results.
"""
