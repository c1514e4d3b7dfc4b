"""Launchers of the C++ kernels. `api` lists them."""
