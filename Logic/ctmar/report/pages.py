"""Filling the templates. Every value is escaped."""

from __future__ import annotations

import jinja2

from ctmar import __version__

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)


def fill(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(version=__version__, **values)
