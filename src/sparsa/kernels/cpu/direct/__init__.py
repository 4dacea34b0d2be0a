"""Direct solves. They run on the host, whatever the device of the operands."""
