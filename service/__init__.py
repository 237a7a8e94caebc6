"""The HTTP API, jobs and workers, the dashboard and the command line."""
