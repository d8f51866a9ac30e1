import json
from pathlib import Path

import pytest

from fewsight import FewsightError
from fewsight.config.runtime_config import RuntimeConfig, apply_saved_settings
from fewsight.config.schema import CameraSettings, StationSettings
from fewsight.config.settings import Settings


def create_settings(state_directory, **fields):
    return Settings(Path("gallery"), state=state_directory, **fields)


def test_runtime_config_override_holds_until_configured_value_changes(tmp_path):
    RuntimeConfig(create_settings(tmp_path)).set_miss_cost(3)
    assert RuntimeConfig(create_settings(tmp_path)).settings.unknown_threshold == 0.25
    assert RuntimeConfig(create_settings(tmp_path, miss_cost=2)).settings.miss_cost == 2


def test_runtime_config_rename_class_updates_camera_rules(tmp_path):
    camera = CameraSettings(expect=["bolt", "nut"], size_limits={"bolt": (10, 20)})
    settings = create_settings(tmp_path, cameras={"gate": camera})
    RuntimeConfig(settings).rename_class("bolt", "screw")
    renamed = RuntimeConfig(settings).settings.get_camera("gate")
    assert (renamed.expect, list(renamed.size_limits)) == (["screw", "nut"], ["screw"])


@pytest.mark.parametrize(
    ("content", "message"), [("{", "delete it to reset it"), (json.dumps({"version": 99}), "upgrade fewsight")]
)
def test_runtime_config_unusable_file_raises_with_remedy(tmp_path, content, message):
    (tmp_path / "settings.json").write_text(content)
    with pytest.raises(FewsightError, match=message):
        RuntimeConfig(create_settings(tmp_path))


def test_apply_saved_settings_several_saved_cameras_and_none_chosen_warns(tmp_path, caplog):
    RuntimeConfig(create_settings(tmp_path)).update_cameras(["gate", "till"], {"expect": ["bolt"]})
    settings, camera = apply_saved_settings(create_settings(tmp_path), None)
    assert settings.get_camera(camera).expect is None
    assert "choose with --camera: gate, till" in caplog.text


def test_runtime_config_lines_and_miss_cost_persist_and_reset(tmp_path):
    configured = Settings(tmp_path, state=tmp_path, miss_cost=2, stations={"both": StationSettings(["a", "b"])})
    RuntimeConfig(configured).update_cameras(["a"], {"lines": {"exit": [[5, 0], [5, 90]]}, "miss_cost": 4})
    config = RuntimeConfig(configured)
    assert config.settings.get_camera("a").lines == {"exit": ((5, 0), (5, 90))}
    assert [config.settings.get_miss_cost(name) for name in ("a", "b", "both")] == [4, 2, 4]
    config.update_cameras(["a"], {"regions": {"slot": {"box": [0, 0, 9, 9]}}, "miss_cost": None})
    assert (config.settings.get_camera("a").lines, config.settings.get_miss_cost("both")) == ({}, 2)
