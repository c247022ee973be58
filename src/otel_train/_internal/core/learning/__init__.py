"""Whether a run learns as it should: its layers' figures, where a NaN began, and mistakes that raise no error.

Hooks attach notes to a step. The checks here read those once the step is finished, and the values have arrived.
"""
