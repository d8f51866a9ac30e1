"""Load generation and capacity measurement, for `fewsight bench`."""
