"""Looks at weights, gradients and inputs on a few steps, and at the graph of a bad loss. It changes none of them."""
