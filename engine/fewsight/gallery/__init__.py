"""The gallery: a directory of images for each class, and their cached embeddings."""
