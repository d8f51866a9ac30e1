"""The `[retention]` table of the config file. Field names are its keys."""

from dataclasses import dataclass

_MIN_SIZE_GB = 0.01
_MAX_SIZE_GB = 1_000_000
_MAX_AGE_DAYS = 36_500


@dataclass(frozen=True)
class RetentionSettings:
    """Limits of the event store. The age is measured from an event's insertion, not by its camera's clock."""

    max_size_gb: float = 4.0
    max_age_days: float = 90.0

    def __post_init__(self) -> None:
        if not _MIN_SIZE_GB <= self.max_size_gb <= _MAX_SIZE_GB:
            raise ValueError(f"max_size_gb must be from {_MIN_SIZE_GB} to {_MAX_SIZE_GB}, got {self.max_size_gb}")
        if not 0 < self.max_age_days <= _MAX_AGE_DAYS:
            raise ValueError(f"max_age_days must be above 0 and at most {_MAX_AGE_DAYS}, got {self.max_age_days}")
