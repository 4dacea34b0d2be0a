"""Graph matching. Everything maximises."""
