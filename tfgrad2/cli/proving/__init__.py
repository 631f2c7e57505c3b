"""What `record` and `compare` use. They observe a program alike, and replay its rules after it has ended.

While it runs: `watched` runs it, `observer` collects samples, and `reach` counts the ops of each rule.
Afterwards: `replay` feeds a sample to a rule, and `equality` tells whether the result is the recorded one.
For `record`, `selection` picks the samples, and `recording` writes the file. For `compare`, `verdicts` pairs
the recorded rules with the port's, and `trials` explains a mismatch.

Only `watched` loads without NumPy and TensorFlow.
"""
