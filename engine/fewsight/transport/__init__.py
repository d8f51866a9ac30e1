"""The ZeroMQ wire protocol and its two clients. docs/wire.md specifies the protocol for other languages."""
