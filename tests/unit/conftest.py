from tests.harness.launcher import plain_environment

__all__ = ["plain_environment"]
