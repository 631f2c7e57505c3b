"""Files in, findings and edits out. Nothing here imports TensorFlow or runs the code that it reads.

`files` finds and writes files, `source_text` and `notebook` turn bytes into code and back, `engine` runs the
`fixers` over a `SourceTree`, and `report` prints the `outcome`. LibCST loads only once a file needs it.
"""
