"""Tests of the GPU path, and the simulated GPU on which they run where there is no real one."""
