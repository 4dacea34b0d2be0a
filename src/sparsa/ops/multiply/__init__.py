"""Products, contractions and attention."""
