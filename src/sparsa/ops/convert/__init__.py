"""The same tensor held in another way, type, place or library."""
