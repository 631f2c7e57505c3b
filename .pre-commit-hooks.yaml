- id: tfgrad2-check
  name: tfgrad2 check
  description: Report TF1 custom gradients that go wrong under TF2.
  entry: tfgrad2 check
  language: python
  types_or: [python, jupyter]
  require_serial: true  # The command spreads the files over the cores itself.
  # The command needs no TensorFlow, so pip skips all dependencies, and the list names those that it imports.
  additional_dependencies:
    - --no-deps
    - libcst>=1.0.1
    - numpy
    - typing-extensions
    - mypy-extensions; python_version < "3.9"
    - typing-inspect; python_version < "3.9"
