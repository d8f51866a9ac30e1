"""Track objects through a stream, in two steps on either side of the embedding model.

Before the model, `box_tracker` links boxes into tracklets and `embedding_gate` selects the crops to embed. Neither
reads a prediction, so frames of one stream can be embedded concurrently without changing the results. After the
classifier, `identity_tracker` accumulates evidence for each object and `event_emitter` produces its events.
"""
