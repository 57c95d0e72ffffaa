"""Fills a page's template. Names that users chose are escaped, so they stay text."""

import base64
import functools

import jinja2

from splitaudit.judging.verdicts import PASS, rejects
from splitaudit.reports.estimates import recovered
from splitaudit.reports.plain_text import visible


def tone_of(verdict: str) -> str:
    """Returns the class by which a page colours a verdict."""
    return "pass" if verdict == PASS else "finding" if rejects(verdict) else "open"


@functools.cache
def environment_of(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters |= {"percent": "{:.1%}".format, "fixed": "{:.3f}".format, "brief": "{:.4g}".format}
    environment.filters["recovered"] = recovered
    environment.globals["tone_of"] = tone_of
    return environment


def render(template: str, figures: dict[str, str], **values: object) -> str:
    # Figures are embedded as images, so that nothing in one can act as part of the page.
    images = {name: base64.b64encode(svg.encode()).decode() for name, svg in figures.items()}
    return environment_of("splitaudit.reports").get_template(template).render(figures=images, **values)
