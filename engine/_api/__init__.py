"""The values that a caller holds: settings, parameters, results and errors.

Any thread may use them.
"""
