"""The demo, which needs no camera or gallery, and its synthetic images."""
