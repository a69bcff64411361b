"""An assignment's source: its cells, its questions and the numbers that a seed draws."""
