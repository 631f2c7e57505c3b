"""Recording on gradient tapes and forward accumulators."""

from __future__ import annotations

try:
    from tensorflow.python.eager import record as _record
except ImportError:  # Before 2.13 these live beside the tape.
    from tensorflow.python.eager import tape as _record

record_operation = _record.record_operation
could_possibly_record = _record.could_possibly_record
stop_recording = _record.stop_recording
