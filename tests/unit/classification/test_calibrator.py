import numpy as np
import pytest

from fewsight.classification.calibrator import DEFAULT_CALIBRATOR_PATH, FORMAT_VERSION, CalibratorWeights
from fewsight.core.errors import FewsightError
from tests.golden.stored_data import CALIBRATOR_PATH as VERSION_1_PATH


def test_calibrator_save_writes_loaded_arrays(tmp_path):
    CalibratorWeights.load().save(tmp_path / "copy.npz")
    with np.load(tmp_path / "copy.npz") as actual, np.load(DEFAULT_CALIBRATOR_PATH) as expected:
        np.testing.assert_equal(dict(actual), dict(expected))


def test_calibrator_load_version_1_has_no_still_network(tmp_path):
    weights = CalibratorWeights.load(VERSION_1_PATH)
    weights.save(tmp_path / "upgraded.npz")
    upgraded = CalibratorWeights.load(tmp_path / "upgraded.npz")
    np.testing.assert_equal(upgraded.to_arrays(), weights.to_arrays())
    assert (upgraded.has_still_network, CalibratorWeights.load().has_still_network) == (False, True)


@pytest.mark.parametrize("filename", ["wrong_shape.npz", "short_version_1.npz", "newer.npz", "text.npz", "missing.npz"])
def test_calibrator_load_invalid_file_raises(tmp_path, filename):
    arrays = CalibratorWeights.load().to_arrays()
    np.savez(tmp_path / "wrong_shape.npz", version=FORMAT_VERSION, **arrays | {"bias": arrays["bias"][:, :3]})
    np.savez(tmp_path / "short_version_1.npz", version=1, **arrays | {"head": arrays["head"][:3]})
    np.savez(tmp_path / "newer.npz", version=FORMAT_VERSION + 1, **arrays)
    (tmp_path / "text.npz").write_text("not a calibrator")
    with pytest.raises(FewsightError, match=filename):
        CalibratorWeights.load(tmp_path / filename)
