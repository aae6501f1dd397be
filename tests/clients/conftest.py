from tests.serve.conftest import model, service, smol, stock  # noqa: F401
