"""Find damage on an object of a known class, by comparing its patches with those of the gallery."""
