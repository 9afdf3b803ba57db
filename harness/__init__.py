"""Runs real vLLM servers for the demo, the benchmarks and the tests."""

import os

# So that no process of ours finds the user's AWS account, or asks a metadata service for one.
NO_AWS_ACCOUNT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}

if not NO_AWS_ACCOUNT.items() <= os.environ.items():  # a child keeps the keys that it was given
    for _name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[_name]
    os.environ.update(NO_AWS_ACCOUNT)
