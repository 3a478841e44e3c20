from tests.kernels.test_tables import own_tables  # noqa: F401
