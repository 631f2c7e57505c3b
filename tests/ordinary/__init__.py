"""Ordinary programs, which no check of tfgrad2 may refuse, warn of, or trace more often.

Each is right as it stands, and has a habit that a check could mistake for a fault: a log, a counter, a cache,
a warm start. Try a new check here first. To add a program, write a test that calls `harness.check`.
"""
