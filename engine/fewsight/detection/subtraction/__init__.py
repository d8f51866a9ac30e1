"""Background subtraction for `find = "motion"`.

Lengths are in pixels of the downscaled frame. Images are uint8, and masks are 0 or 255.
"""
