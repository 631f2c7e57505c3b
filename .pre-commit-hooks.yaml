- id: tfgrad2-check
  name: tfgrad2 check
  description: Report TF1 custom gradients that go wrong under TF2.
  entry: tfgrad2 check
  language: python
  types_or: [python, jupyter]
  additional_dependencies: ["libcst>=1.0.1"]
