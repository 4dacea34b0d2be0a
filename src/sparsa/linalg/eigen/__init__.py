"""Some eigenvalues of Hermitian matrices. Each problem is put as the lowest of a `Pencil`, scaled to entries near 1."""
