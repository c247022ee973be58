"""Counts model FLOPs from the real forward pass, eager or compiled. Nothing is run twice."""
