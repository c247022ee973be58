"""Reads run records, and says what they show. Nothing here is imported by a training."""
