from harness.backends.s3 import S3
from tests.backends import conformance

BACKEND = S3


class TestConformance(
    conformance.AnyTier,
    conformance.UnderADisk,
    conformance.WithAServer,
    conformance.AcrossANetwork,
):
    pass
