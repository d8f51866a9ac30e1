"""`scan` on a Ray cluster. Workers run the same pipeline, and need no shared file system."""
