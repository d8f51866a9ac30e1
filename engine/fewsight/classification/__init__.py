"""Few-shot open-set classification of embeddings. It takes arrays, and knows nothing of images or models."""
