"""What a rank can ask about the Spark task above it."""

import os

GPUS_VARIABLE = "HVD_SPARK_GPUS"


def get_available_devices() -> list[str]:
    """The addresses of the GPUs that Spark has given to this rank's task."""
    return os.environ.get(GPUS_VARIABLE, "").split()
