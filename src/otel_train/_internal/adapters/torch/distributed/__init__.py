"""Waits for other ranks, replicas and pipelines. Nothing here issues a collective."""
