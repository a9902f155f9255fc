"""Device code for xtrain, compiled by numba-cuda. Nothing here imports from xtrain."""
