"""The `verify` command."""

import json
from dataclasses import dataclass
from typing import Annotated

import typer

from fewsight.cli.options import JsonOption, ModelOptions
from fewsight.cli.output import escape_control_characters


@dataclass(kw_only=True)
class VerifyCommand(ModelOptions):
    """Print the probability that two images show the same class."""

    query_path: Annotated[str, typer.Argument(metavar="IMAGE", help="The query image.")]
    candidate_paths: Annotated[
        list[str], typer.Argument(metavar="CANDIDATES...", help="Several are listed by descending probability.")
    ]
    as_json: JsonOption = False

    def run(self) -> None:
        from fewsight.pipeline.verifier import Verifier

        probabilities = Verifier(self.create_model_config()).probabilities(self.query_path, self.candidate_paths)
        for probability, path in sorted(zip(probabilities, self.candidate_paths, strict=True), reverse=True):
            if self.as_json:
                print(json.dumps({"path": path, "probability": probability}))
            elif len(self.candidate_paths) > 1:
                print(f"{probability:.4f}  {escape_control_characters(path)}")
            else:
                print(f"{probability:.4f}")
