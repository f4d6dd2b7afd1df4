"""Saving, listing and loading reports. Only saving needs matplotlib."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from ...store.artefacts import Artefacts
from ...store.errors import NotFoundError
from ...store.reader import Store
from ..arguments import StoreLike, Url, artefacts_of, as_store
from ..formats import decode
from .report import Origin, Report

KIND = "reports"
_SLOT = "<!--out-of-date-->"
_BANNER = '<p class="warning">Out of date: the store has changed since this report was made.</p>'


@dataclass
class ReportInfo:
    name: str
    kind: str
    created: str
    origins: list[Origin]
    findings: list[str]
    html: str | None
    out_of_date: bool


def save_report(report: Report, artefacts: Artefacts) -> Report:
    """Name the report and write its page, then its JSON, which makes it appear in lists."""
    from .page import render

    now = datetime.now(UTC)
    report.created = now.isoformat(timespec="microseconds")
    report.name = f"{report.kind}-{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    report.json = artefacts.url(KIND, f"{report.name}.json")
    report.html = artefacts.save(KIND, f"{report.name}.html", render(report).encode())
    artefacts.save(KIND, f"{report.name}.json", msgspec.json.encode(report))
    return report


def list_reports(store: StoreLike, *, kind: str | None = None, out: Url | None = None) -> list[ReportInfo]:
    """The store's reports, newest first. `out` is where they were saved, if not in the store."""
    store = as_store(store)
    artefacts = artefacts_of(store, out)
    if not artefacts.listable():
        raise NotFoundError(
            f"The server of {artefacts.objects.url} lists no folders, so reports and probes cannot be found there. "
            "Use the store's folder or s3:// URL, or the service's own routes."
        )
    reports = []
    for file in artefacts.names(KIND):
        if file.endswith(".json") and (kind is None or file.startswith(f"{kind}-")):
            report = decode(artefacts.load(KIND, file), ReportInfo, artefacts.url(KIND, file))
            if out is None or _about(report.origins, store):
                report.out_of_date = _out_of_date(report.origins, store)
                report.html = artefacts.url(KIND, f"{report.name}.html")
                reports.append(report)
    return sorted(reports, key=lambda report: report.created, reverse=True)


def load_report(store: StoreLike, name: str, *, out: Url | None = None) -> Report:
    """A report by its name, or the newest of a kind, such as "profile"."""
    store = as_store(store)
    artefacts = artefacts_of(store, out)
    if (data := artefacts.find(KIND, f"{name}.json")) is None:
        if not (of_kind := [info for info in list_reports(store, kind=name, out=out) if info.kind == name]):
            raise NotFoundError(f"{store.name} has no {name!r} report.")
        name = of_kind[0].name
        data = artefacts.load(KIND, f"{name}.json")
    report = decode(data, Report, artefacts.url(KIND, f"{name}.json"))
    report.json, report.html = (artefacts.url(KIND, f"{name}.{suffix}") for suffix in ("json", "html"))
    report.out_of_date = _out_of_date(report.origins, store)
    return report


def report_page(store: StoreLike, name: str, *, out: Url | None = None) -> str:
    """The report's HTML, with a warning on top if it is out of date."""
    store = as_store(store)
    report = load_report(store, name, out=out)
    page = artefacts_of(store, out).load(KIND, f"{report.name}.html").decode()
    return page.replace(_SLOT, _BANNER) if report.out_of_date else page


def _about(origins: list[Origin], store: Store) -> bool:
    return any(origin.version.startswith(store.manifest.uid) for origin in origins)


def _out_of_date(origins: list[Origin], store: Store) -> bool:
    return all(origin.version != store.version for origin in origins)
