"""Settings: their schema, the config file, runtime changes and input limits."""
