from fewsight.utils.system import read_cgroup_quotas


def test_cgroup_quotas_include_parent_groups(tmp_path):
    for group, setting in {"": "max 100000", "a": "250000 100000", "a/b": "800000 100000"}.items():
        (tmp_path / group).mkdir(exist_ok=True)
        (tmp_path / group / "cpu.max").write_text(setting)
    assert read_cgroup_quotas(tmp_path, "/a/b") == [8, 3]
