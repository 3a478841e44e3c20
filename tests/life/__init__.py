import tests.plugin  # noqa: F401  (it puts the examples on the path)
