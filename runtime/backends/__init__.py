"""The ways to run a network, behind one protocol: the CPU, int8 and CUDA."""
