"""Times sparsa beside its fastest peers. `docs/performance.md` gives the method."""
