"""The OpenAPI description as one page, with no scripts and nothing from other sites."""

from typing import Any

from jinja2 import Template

_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>uniperceiver API</title>
<style>
body { font: 16px/1.5 system-ui; max-width: 60em; margin: 2em auto; padding: 0 1em; color-scheme: light dark }
td { padding: .2em 1.5em .2em 0; vertical-align: top }
</style>
{% macro kind(x) %}
{% if '$ref' in x %}{% set name = x['$ref'].split('/')[-1] %}<a href="#{{ name }}">{{ name }}</a>
{% elif x.anyOf or x.oneOf %}{% for each in x.anyOf or x.oneOf if each.type != 'null' %}
{{ '' if loop.first else 'or' }} {{ kind(each) }}{% endfor %}
{% elif x.type == 'array' %}list of {{ kind(x['items']) }}
{% elif 'const' in x or x.enum %}<code>{{ (x.enum or [x.const]) | map('tojson') | join(', ') }}</code>
{% else %}{{ x.type }}{% endif %}
{% endmacro %}
<h1>uniperceiver {{ info.version }}</h1><p>The same as <a href="openapi.json">openapi.json</a>.
{% for path, methods in paths.items() %}{% for method, route in methods.items() %}
<h3><code>{{ method | upper }} {{ path }}</code></h3><p>{{ route.description }}
{% if route.requestBody %}Its body: {{ kind(route.requestBody.content['application/json'].schema) }}{% endif %}
{% endfor %}{% endfor %}
<h2>Bodies</h2>
{% for name, schema in components.schemas.items() if 'ValidationError' not in name %}
<h3 id="{{ name }}">{{ name }}</h3><table>
{% for key, x in schema.properties.items() %}<tr><td><code>{{ key }}</code><td>{{ kind(x) }}
<td>{{ 'Required.' if key in schema.required }} {{ x.description }}{% endfor %}
</table>{% endfor %}
"""


def reference_page(openapi: dict[str, Any]) -> str:
    return Template(_PAGE, autoescape=True).render(openapi)
