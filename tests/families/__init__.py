import tests.plugin  # noqa: F401  (puts the examples on the path)
