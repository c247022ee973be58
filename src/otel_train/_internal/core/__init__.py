"""Turns facts into figures. Plain Python on one thread; every time is passed in."""
