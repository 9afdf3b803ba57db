from harness.backends.posix import Posix
from tests.backends import conformance

BACKEND = Posix


class TestConformance(conformance.AnyTier):
    pass
