"""Reports on the stored events."""

import contextlib
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Response

from fewsight.reports import DEFAULT_MAX_REJECTS, MAX_REJECTS
from fewsight.reports.builder import build_report, parse_interval
from fewsight.reports.csv_export import CSV_FILE_ENCODING, render_crossings_csv, render_objects_csv
from fewsight.reports.html_page import CONTENT_SECURITY_POLICY, render_html
from fewsight.reports.schema import Report
from fewsight.storage.event_history import EventHistory
from fewsight.web.api.dependencies import Context
from fewsight.web.api.events import Filter

router = APIRouter(tags=["events"])


@router.get(
    "/report", name="report", response_model=Report, responses={200: {"content": {"text/csv": {}, "text/html": {}}}}
)
def get_report(
    context: Context,
    event_filter: Filter,
    interval: Annotated[str | None, Query(description="Such as `15m`, `8h` or `1d`.")] = None,
    rejects: Annotated[int, Query(ge=0, le=MAX_REJECTS, description="How many to list.")] = DEFAULT_MAX_REJECTS,
    format: Literal["json", "html", "csv", "crossings-csv"] = "json",
) -> Response:
    """Counts of the objects that left by class, camera and interval, as `fewsight report` gives them."""
    gallery = context.service.gallery
    interval_s, metadata = parse_interval(interval), gallery.list_metadata()
    # A connection of its own, so that a long report does not delay the other routes.
    with context.decode_slots, contextlib.closing(EventHistory(gallery.state_directory)) as history:
        report = build_report(history, event_filter, metadata, interval_s=interval_s, max_rejects=rejects)
        if format == "html":
            headers = {"Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'"}
            return Response(render_html(report, history.read_image), media_type="text/html", headers=headers)
    if format == "json":
        return Response(msgspec.json.encode(report), media_type="application/json")
    name, render_csv = ("objects", render_objects_csv) if format == "csv" else ("crossings", render_crossings_csv)
    headers = {"Content-Disposition": f'attachment; filename="fewsight-{name}.csv"'}
    return Response(render_csv(report).encode(CSV_FILE_ENCODING), media_type="text/csv", headers=headers)
