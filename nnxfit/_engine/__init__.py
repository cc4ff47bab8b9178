"""Runs steps fast: splits the graph once, compiles, does many steps a call, and places arrays on a mesh."""
