"""The process that follows a run's records, to post to a webhook and to end a hung job.

A training imports only `launch.py` and `protocol.py`.
"""
