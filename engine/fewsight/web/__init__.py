"""The HTTP server: the API, its authentication, and the console."""
