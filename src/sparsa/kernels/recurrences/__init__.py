"""The steps of iterative methods: updates of vectors and of scalars, dot products, and linear maps.

A step is written once, as a function that reads and assigns the attributes of a `State`. On the CPU it is recorded
(`recording.py`), and all that lies between two dot products or maps becomes one loop. Elsewhere it runs as it stands,
on tensors, and never waits for the device.
"""
