"""Train an embedding model with a Siamese or a triplet loss."""
