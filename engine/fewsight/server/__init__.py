"""The daemon: sockets, queues and threads around the pipeline."""
