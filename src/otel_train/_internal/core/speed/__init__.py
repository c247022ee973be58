"""Why a run is slow: the script's lines, recompilations, and how its steps and its memory change over time.

The rules here are plain functions. A rank uses them for its events, and the report for its findings.
"""
