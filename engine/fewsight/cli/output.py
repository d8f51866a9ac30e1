"""Format messages, tables and reports for a terminal. Labels and names are untrusted, and never parsed as markup."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from fewsight.evaluation.reporting import Report

log = logging.getLogger(__name__)


def create_console() -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False)


def escape_control_characters(value: object) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


def format_message(message: Mapping[str, Any]) -> "Text":
    """Summarize a serialized error, camera status, event or result in one line."""
    from rich.text import Text

    if "error" in message:
        return Text(f"error: {escape_control_characters(message['error'])}", "red")
    if "status" in message:
        duplicate_note = ", and two senders use its name" if message["duplicate"] else ""
        is_healthy = message["status"] == "online" and not message["duplicate"]
        return Text(f"is {message['status']}{duplicate_note}", "dim" if is_healthy else "red")
    if "event" in message:
        duration = f" after {message['duration']:.1f} s ({message['reason']})" if "duration" in message else ""
        event_name = (f"{message['event']:<8} ", "cyan")
        crossing = f" {escape_control_characters(message['line'])} {message['direction']}" if "line" in message else ""
        return Text.assemble(event_name, f"#{message['track']} ", _format_prediction(message), duration, crossing)
    return Text("; ").join(map(_format_object, message["objects"])) or Text("no objects", "dim")


def _format_object(fields: Mapping[str, Any]) -> "Text":
    text = _format_prediction(fields)
    if "found_as" in fields:
        text.append(f" (detected as {escape_control_characters(fields['found_as']['label'])})", "dim")
    return text


def _format_prediction(fields: Mapping[str, Any]) -> "Text":
    """`fields` is a serialized object or event."""
    from rich.text import Text

    escape = escape_control_characters
    region = f"{escape(fields['region'])}: " if "region" in fields else ""
    if fields["unknown"]:
        nearest = f", nearest {escape(fields['nearest'])}" if fields["nearest"] else ""
        return Text.assemble(region, ("unknown", "bold red"), (f" {fields['unknown_score']:.0%}{nearest}", "dim"))
    label = (escape(fields["label"]), "bold yellow" if fields["ambiguous"] else "bold green")
    has_runner_up = fields["ambiguous"] and len(fields["candidates"]) > 1
    runner_up = f", or {escape(fields['candidates'][1]['label'])}" if has_runner_up else ""
    is_flagged = fields.get("anomalous") and fields.get("because") != "anomalous"
    anomaly = (f" anomalous {fields['anomaly_score']:.0%}", "bold red") if is_flagged else ""
    violation = (f" unexpected: {fields['because']}", "bold red") if fields.get("unexpected") else ""
    return Text.assemble(region, label, (f" {fields['confidence']:.0%}{runner_up}", "dim"), anomaly, violation)


def print_table(title: str | None, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    title = title and escape_control_characters(title)
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else escape_control_characters(cell) for cell in row))
    create_console().print(table)


def print_report(report: "Report", as_json: bool, html_path: Path | None = None) -> None:
    """Print `report` as tables or as JSON, and also write it to any `html_path`."""
    if as_json:
        print(json.dumps(report.data))
    else:
        console = create_console()
        console.print(escape_control_characters(report.title), end="\n\n", style="bold", soft_wrap=True)
        for table in report.tables:
            print_table(table.title, table.columns, table.rows)
        for note in report.notes:
            console.print(f"- {escape_control_characters(note)}", soft_wrap=True)
    if html_path:
        html_path.write_text(report.to_html(), "utf-8", "backslashreplace")
        log.info("wrote %s", html_path)
