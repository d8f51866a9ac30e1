"""The `prepare` command."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from fewsight.cli.options import OptionalGalleryOption, PipelineOptions


@dataclass(kw_only=True)
class PrepareCommand(PipelineOptions):
    """Download, build and compile everything that serve needs, so that it starts without a network."""

    gallery_directory: OptionalGalleryOption = None

    def run(self) -> None:
        with tempfile.TemporaryDirectory() as empty_gallery:
            settings = self.create_settings(self.gallery_directory or Path(empty_gallery))
            from fewsight.diagnostics.cache_warmup import warm_caches

            warm_caches(settings)
