"""Shape and index: entries are moved, chosen or joined, and their values stay as they are."""
