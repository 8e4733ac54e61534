from tests.api.conftest import seeded  # noqa: F401
