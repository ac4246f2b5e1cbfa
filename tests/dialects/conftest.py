import pytest


@pytest.fixture(params=["kernels", "reference"])
def engine(request):
    """Turns an operator into its compiled call, or into its call through the reference."""
    return (lambda op: op) if request.param == "kernels" else (lambda op: op.reference)
