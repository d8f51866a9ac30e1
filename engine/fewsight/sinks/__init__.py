"""Message destinations other than ZeroMQ. A module that defines `SINK_TYPE` adds a kind of sink; see `registry`."""
