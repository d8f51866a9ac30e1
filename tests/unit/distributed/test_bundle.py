import pickle
import shutil

from fewsight.config.model import ModelConfig
from fewsight.config.schema import CameraSettings
from fewsight.config.settings import Settings
from fewsight.distributed.bundle import WORKER_CAMERA, WorkerBundle
from fewsight.pipeline.offline import scan_files
from fewsight.pipeline.pipeline import Pipeline
from tests.golden.images import draw_image, write_gallery, write_image
from tests.golden.stored_data import EMBEDDER_PATH


def test_bundle_with_refiner_and_metadata_needs_no_driver_files_and_matches_local_scan(tmp_path):
    driver_directory = tmp_path / "driver"
    gallery = write_gallery(driver_directory / "gallery")
    (gallery / "red" / "metadata.toml").write_text('sku = "R-1"')
    model_path = shutil.copy(EMBEDDER_PATH, driver_directory)
    model = ModelConfig(model_path, device="cpu", refiner=model_path)
    settings = Settings(gallery, model, cameras={"till": CameraSettings(miss_cost=2)})
    paths = [str(write_image(tmp_path / f"{label}.png", draw_image(label, 5))) for label in ("red", "cyan")]
    expected = [result.serialize() for result in scan_files(Pipeline(settings), paths, "till", 1)]

    bundle = pickle.loads(pickle.dumps(WorkerBundle.from_settings(settings, "till").prepare_for_gpus()))
    shutil.rmtree(driver_directory)
    pipeline = bundle.create_pipeline(tmp_path, "cpu")
    assert pipeline.embedder.refiner
    assert [result.serialize() for result in scan_files(pipeline, paths, WORKER_CAMERA, 1)] == expected
    assert expected[0]["objects"][0]["metadata"] == {"sku": "R-1"}
