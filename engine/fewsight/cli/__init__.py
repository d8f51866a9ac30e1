"""The command line. Each command imports its dependencies when it runs, so that `--help` is fast.

A command is a function, or a dataclass that inherits groups of options from `options` and has a `run` method. Command
names and flags are a public interface: state them explicitly.
"""

import logging
import os
import sys
from typing import Protocol

import typer

from fewsight.cli import (
    bench,
    demo,
    doctor,
    evaluate,
    evaluate_defects,
    export,
    keys,
    prepare,
    publish,
    report,
    scan,
    serve,
    train,
    unknowns,
    verify,
    watch,
)
from fewsight.cli.process import configure_logging
from fewsight.core.errors import FewsightError


class _Command(Protocol):
    def run(self) -> None: ...


def _run_command(command: _Command | None) -> None:
    """Receive the return value of the command's callable: an instance of a dataclass, or None from a function."""
    if command is not None:
        command.run()


app = typer.Typer(
    help="Recognize objects in camera streams from a few images of each class, and flag unknown objects.",
    result_callback=_run_command,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo.demo)
app.command("serve")(serve.ServeCommand)
app.command("publish")(publish.publish)
app.command("watch")(watch.watch)
app.command("scan")(scan.ScanCommand)
app.command("report")(report.ReportCommand)
app.command("verify")(verify.VerifyCommand)
app.command("bench")(bench.BenchCommand)
app.command("keys")(keys.keys)
app.command("doctor")(doctor.DoctorCommand)
app.command("prepare")(prepare.PrepareCommand)
app.command("export")(export.ExportCommand)
app.add_typer(unknowns.app, name="unknowns")
evaluate.app.command("defects")(evaluate_defects.DefectsCommand)
app.add_typer(evaluate.app, name="eval")
app.add_typer(train.app, name="train")


def main() -> None:
    # The matrices are small, and idle BLAS threads spin on the cores that the model needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    configure_logging()
    try:
        app(prog_name="fewsight")
    except (FewsightError, OSError) as error:
        logging.getLogger(__name__).critical("error: %s", error)
        sys.exit(1)
