"""The operations, a family to a file. Each is written once, for every device and every kind of tensor."""
