"""A report's route: the models of its query string and its rows, and its answer."""

import io
from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, create_model, model_validator
from starlette.responses import Response

from condormeter.access import RefusalError
from condormeter.reports.columns import Unit
from condormeter.reports.listings import Listing
from condormeter.reports.question import Question, parameter
from condormeter.reports.render.html import render
from condormeter.reports.render.output import WRITERS, exported_section
from condormeter.reports.report import Section
from condormeter.settings.ad_options import DEFAULT_TEXT_FIELDS
from condormeter.settings.types import CaseBlind
from condormeter.text import Medium
from condormeter.web.session import MOST_ROWS, Session

API_FIELDS: dict[str, Any] = {
    "top": (int | None, parameter(None, "N", "Only the first N rows.", ge=1, le=MOST_ROWS)),
    "format": (Annotated[Literal["json", "csv", "html"], CaseBlind], "json"),
}


class QueryString(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Drop a form's empty fields, and take flags without a value or spelt as on the command line.

        A project or a site can be given by its name, as a form does.
        """
        values: dict[str, Any] = {}
        conditions: list[str] = []
        for key, value in given.items():
            field = cls.model_fields.get(name := key.replace("-", "_"))
            if name in DEFAULT_TEXT_FIELDS:
                conditions += [f"{name}={value}"] if value else []
            elif field is None:
                values[key] = value
            elif field.annotation is bool:
                values[name] = value == "" or value
            elif value := list(filter(None, value)) if isinstance(value, list) else value:
                values[name] = value
        return values | ({"where": [*conditions, *values.get("where", ())]} if conditions else {})


class Error(BaseModel):
    error: str
    parameter: str | None


def query_model(kind: type[Question], without: str, **own_fields: Any) -> type[QueryString]:
    fields: dict[str, Any] = {
        name: (field.annotation, field) for name, field in kind.model_fields.items() if name != without
    }
    fields["offset"] = int, parameter(0, "N", "Skip so many rows.", ge=0, le=MOST_ROWS)
    return create_model(kind.__name__, __base__=QueryString, **fields | own_fields)


def row_model(kind: type[Question]) -> type[BaseModel]:
    """Describe a row of the first section. `by` and a site's attributes add keys."""
    types = {Unit.TIME: datetime, Unit.FLAG: bool}
    fields: dict[str, Any] = {
        key: (types.get(unit, str if unit.is_text else float) | None, None)
        for key, unit in kind.sections[0].columns.items()
    }
    return create_model(f"{kind.__name__}Row", __config__=ConfigDict(extra="allow"), **fields)


def answer(session: Session, name: str, question: Question, format: str) -> Response:
    if question.top is None and question.offset:
        question.top = MOST_ROWS
    # To skip so many records is quick, and to read them would take seconds.
    if question.top is None and question.has_period and isinstance(question, Listing):
        _refuse_rows(session.report(question, top=1, offset=MOST_ROWS)[0].sections[0], 0)
    (report, selection), out = session.report(question), io.StringIO()
    if format == "html":
        out.write(render(report, selection, Medium.PAGE))
    else:
        WRITERS[format](
            exported_section(report, _refuse_rows(report.section(question.section), MOST_ROWS), format), out
        )
    if format == "json":
        return Response(out.getvalue(), media_type="application/json")
    parts = ["statement" if report.is_statement else name, question.section]
    disposition = f'attachment; filename="{selection.file_name(filter(None, parts))}.{format}"'
    return Response(out.getvalue(), 200, {"Content-Disposition": disposition}, f"text/{format}")


def _refuse_rows(section: Section, most: int) -> Section:
    if len(rows := list(islice(section.rows, most + 1))) > most:
        raise RefusalError(400, f"top: there are over {MOST_ROWS:,} rows. Choose a shorter period, or give top.", "top")
    return section.of(rows)
