"""Image datasets in directories and zip archives, for training and evaluation."""
