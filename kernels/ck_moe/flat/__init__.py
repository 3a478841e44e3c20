"""Grouped flatmm: GEMMs on pre-shuffled weights, in contiguous or masked groups. The list form is in `lists`."""
