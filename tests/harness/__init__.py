"""Real MPI jobs for tests. conftest.py offers them as `on_ranks`, `on` and `launch`."""
