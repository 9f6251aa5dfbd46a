"""The stress benchmark: a mixed load, and then trials of memory and fairness."""
