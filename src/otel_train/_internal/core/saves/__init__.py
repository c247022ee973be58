"""What a checkpoint is worth: whether its weights are good, which is best, and where its file is now.

`files.py` is the only module of the core that reads the disk.
"""
