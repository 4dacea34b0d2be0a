"""Sampling, walks and graph building. Row `i` lists the nodes that `i` gathers from."""
