import pytest

from fewsight import FewsightError
from fewsight.config.loader import read_config
from fewsight.config.schema import CameraSettings, Region

VALID_CONFIG = """version = 1
[cameras.belt]
find = "motion"
[cameras."étagère 1".regions.left]
box = [1, 2, 30, 40.5]
"""


@pytest.mark.parametrize(
    "content",
    [VALID_CONFIG.encode(), VALID_CONFIG.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["utf-8", "bom_and_crlf"],
)
def test_read_config_valid_file_returns_camera_settings(tmp_path, content):
    (tmp_path / "config.toml").write_bytes(content)
    shelf = CameraSettings(regions={"left": Region((1, 2, 30, 40.5))})
    assert read_config(tmp_path / "config.toml")["cameras"] == {"belt": CameraSettings("motion"), "étagère 1": shelf}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[camera.a]", "camera is not a setting; did you mean cameras?"),
        ("[cameras.a]\nfnd = 1", "cameras.a.fnd is not a setting; did you mean find?"),
        ("[cameras.a.regions.b]\nbox = [0, 0, 9, 9]\nzoom = 2", "here you can set: box, mask"),
        ("[cameras.a.regions.b]\nbox = [1, 2, 3]", "box = [1, 2, 3]: write it like [10, 20, 110, 220]"),
        ("[cameras.a.regions.b]\nbox = [50, 50, 20, 20]", "x0 < x1"),
        ("[cameras.a.regions.b]\nbox = [0.1, 0.1, 0.5, 0.9]", "not in fractions"),
        ("[cameras.a.regions.b]\nbox = [0, 0, nan, 9]", "cameras.a.regions.b"),
        ("[cameras.a.regions.b]\nmask = [[0, 0], [5, 5]]", "three or more vertices"),
        ("[cameras.a.regions.b]", "needs box"),
        ('[cameras.a]\nfind = "motion"\nregions.b.box = [0, 0, 9, 9]', "either regions or find"),
        ('[[cameras]]\nname = "a"', "write a table, such as [cameras.NAME]"),
        ('[cameras.a]\nexpect = "bolt"', 'write it like ["M6 bolt"'),
        ("[cameras.a.size_limits]\nbolt = 90", "size_limits.bolt = 90: write it like [80, 110]"),
        ("[cameras.a.size_limits]\nbolt = [90, 10]", "[minimum, maximum]"),
        ("[cameras.a]\nmiss_cost = 0", "miss_cost must be above 0"),
        ('[cameras.a]\nmiss_cost = "high"', 'cameras.a.miss_cost = "high"'),
        ("[cameras.a.lines]\nexit = [1, 2, 3, 4]", "lines.exit = [1, 2, 3, 4]: write it like [[320, 0], [320, 480]]"),
        ("[cameras.a.lines]\nexit = [[5, 5], [5, 5]]", "the line 'exit' needs two different points"),
        ("[cameras.a.lines]\nexit = [[0.5, 0], [0.5, 1]]", "not in fractions"),
        ("[cameras.a]\nlines = [[5, 0], [5, 9]]", "write a table, such as [cameras.a.lines]"),
        ("[cameras.a]\nlines.exit = [[5, 0], [5, 9]]\nregions.b.box = [0, 0, 9, 9]", "regions do not move"),
        ("[cameras.a.detector]\nthreshhold = 0.5", "did you mean threshold?"),
        ("[cameras.a.detector]\nthreshold = 2", "threshold must be above 0 and at most 1"),
        ("[retention]\nmax_size = 2", "did you mean max_size_gb?"),
        ("[retention]\nmax_age_days = 0", "max_age_days must be above 0"),
        ("[cameras.a]\nfps = 5", "a camera with a source"),
        ('[cameras.a]\nsource = "rtsp://me:s3cret@door"\nfps = 0', "above 0"),
        ("[cameras.a]\nsource = rtsp://me:s3cret@door", "line 2"),
        ('[stations.s]\ncameras = ["a"]', "two or more"),
        ('[stations]\ns.cameras = ["a", "b"]\nt.cameras = ["b", "c"]', "'b' is in two stations"),
        ('[stations.a]\ncameras = ["a", "b"]', "both a station and a camera"),
        ("[sinks.s]\nresults = true", "sinks.s: it needs to"),
        ('[sinks.s]\nto = "mqtt://me:s3cret@broker"\nresult = true', "did you mean results?"),
        ('[sinks.s]\nto = "amqp://me:s3cret@broker"', "a sink is mqtt://"),
        ("[cameras.tür]", "needs quotes"),
        ("version = 2", "upgrade"),
        ("[cameras.a]\nfind = “motion”", "line 2"),
        ("version = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_config_invalid_file_raises_with_key_and_remedy(tmp_path, content, message):
    (tmp_path / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(FewsightError) as error_info:
        read_config(tmp_path / "config.toml")
    assert message in str(error_info.value)
    assert "s3cret" not in str(error_info.value)
