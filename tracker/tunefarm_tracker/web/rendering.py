"""Fills the pages' templates. All text is escaped, and a browser is told to load nothing from anywhere else."""

import functools
import re
import time
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse
from starlette.routing import Route

from tunefarm.core import wording
from tunefarm.core.explanation import beats_peak
from tunefarm_tracker.web.charts import variant_style

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_SPANS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ago(unix_s: float) -> str:
    seconds = time.time() - unix_s
    return next((f"{seconds // span:.0f} {unit} ago" for span, unit in _SPANS if seconds >= span), "just now")


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def _with_code(text: str) -> Markup:
    """Sets what a message has between backquotes as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
)
_TEMPLATES.filters.update(
    {one.__name__: one for one in (wording.duration, wording.timed, wording.knobs, wording.scaled, wording.job_state)},
    roofline_words=wording.roofline_words,
    occupancy_words=wording.occupancy_words,
    effect_words=wording.effect_words,
    table_words=wording.table_words,
    device_states=wording.device_states,
    model_verdict=wording.model_verdict,
    beats_peak=beats_peak,
    variant_style=variant_style,
    sentence=_sentence,
    with_code=_with_code,
    counted=_counted,
    ago=_ago,
    grouped="{:,}".format,
    percent="{:.0%}".format,
    times="{:.2f}×".format,
    rate=rate,
)


def compile_templates() -> None:
    """Compiles the templates ahead of time, so that no visitor waits for it."""
    for name in _TEMPLATES.list_templates():
        _TEMPLATES.get_template(name)


def render(template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    return HTMLResponse(_TEMPLATES.get_template(template).render(values), status, _HEADERS)


def static_routes() -> list[Route]:
    async def send(file: Path, _: Request) -> FileResponse:
        return FileResponse(file, headers={"Cache-Control": "no-cache"})  # An upgrade changes them under the same name.

    files = Path(__file__).with_name("static").iterdir()
    return [Route(f"/static/{file.name}", functools.partial(send, file)) for file in files]


def number_in(request: Request, name: str) -> int | None:
    text = request.query_params.get(name, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 18 else None
