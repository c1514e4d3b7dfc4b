"""Checks, the order of steps and autograd, written once above the three backends."""
