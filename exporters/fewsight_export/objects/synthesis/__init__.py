"""Generated scenes with boxes, for domain randomization.

Images are uint8 RGB and sizes are (width, height). Numeric literals in calls to a `Sampler` are the probabilities and
ranges of the scene distribution; lengths in them are fractions of the image being drawn, unless they are integers.
"""
