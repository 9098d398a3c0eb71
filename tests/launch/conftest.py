from tests.harness.launcher import fake_ssh, horovodrun, plain_environment

__all__ = ["fake_ssh", "horovodrun", "plain_environment"]
