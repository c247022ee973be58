"""Exports over gRPC without starting gRPC's native library, which does not survive a fork.

With its fork handlers on, the library can crash a child that is forked during an export. With them off, a child can't
use gRPC at all. Either would kill a DataLoader's worker. So the SDK's exporters get a channel written in Python.
"""
