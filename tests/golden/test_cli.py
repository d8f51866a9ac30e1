from .json_outputs import describe_json_outputs
from .processes import describe_cli
from .snapshot import assert_snapshot_holds


def test_cli_every_command_keeps_released_parameters():
    assert_snapshot_holds("cli", describe_cli())


def test_cli_with_json_flag_keeps_released_keys(tmp_path):
    assert_snapshot_holds("json_outputs", describe_json_outputs(tmp_path))
