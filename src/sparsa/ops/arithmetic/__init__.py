"""Functions of each element, of one tensor or two."""
