"""Lays the report out. Every text goes through ``escape``, since most may hold a user's words."""

import base64
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from sb3_marl.diagnostics.diagnoses import FEWEST_TIMESTEPS, diagnose
from sb3_marl.diagnostics.history import RETURN, History
from sb3_marl.diagnostics.trends import has_opposed_sides
from sb3_marl.experiments.report.sections import Section, sections_of

_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; overflow-wrap: anywhere;
       max-width: 1160px; margin: 0 auto; padding: 16px 20px 48px; }
h1 { font-size: 24px; margin: 8px 0 0; }
h2 { font-size: 18px; margin: 28px 0 4px; padding-top: 10px; border-top: 1px solid #ddd; }
h3 { font-size: 15px; margin: 0; }
p { margin: 4px 0; }
.note { color: #595959; }
.finding { border-left: 4px solid #d55e00; background: #fdf3ec; padding: 8px 14px; margin: 10px 0; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr));
          gap: 14px 24px; margin-top: 12px; }
figure { margin: 0; }
figcaption { font-size: 13px; font-weight: 600; }
svg { width: 100%; display: block; }
svg text { font-size: 10px; fill: #595959; }
polyline { fill: none; stroke-width: 1.4; stroke-linejoin: round; }
.legend { font-size: 12px; margin: 0; }
.legend span { display: inline-block; margin-right: 10px; }
.legend i { display: inline-block; width: 16px; margin-right: 4px; vertical-align: middle; }
img { max-width: 100%; border: 1px solid #ddd; margin-top: 8px; }
th, td { text-align: left; vertical-align: top; padding: 1px 20px 1px 0; font: 13px/1.5 ui-monospace, monospace; }
th { color: #595959; min-width: 22ch; }
"""


def report_page(
    history: History,
    arguments: Mapping[str, Any],
    settings: Mapping[str, Any],
    film: bytes | None,
    left_out: Sequence[str],
) -> str:
    """:param arguments: those of the run's ``args.yml``.
    :param film: a GIF.
    :param left_out: a sentence for each part that could not be made.
    """
    title = f"{arguments['algo']} on {arguments['env']}"
    n_timesteps = int(history.columns["timesteps"].max(initial=0))
    planned = settings.get("n_timesteps")
    of_planned = f" of {planned:,}" if isinstance(planned, int) and planned > n_timesteps else ""
    parts = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{escape(title)}</h1>",
        _note(f"Seed {arguments['seed']}, {n_timesteps:,}{of_planned} timesteps recorded."),
        "<h2>Diagnoses</h2>",
        _diagnoses(history),
        *map(_note, [*_limits(history, n_timesteps), *left_out]),
        *map(_section, sections_of(history)),
        "" if film is None else _film(film),
        "<h2>Settings</h2>",
        _note("As the run's folder has them. All others had their defaults."),
        _table({**arguments, **settings}),
        "</body></html>",
    ]
    return "\n".join(parts)


def _diagnoses(history: History) -> str:
    boxes = [
        f'<div class="finding"><h3>{escape(name)}</h3><p>{escape(finding)}</p><p>{escape(advice)}</p></div>'
        for name, finding, advice in diagnose(history)
    ]
    return "\n".join(boxes) or "<p>No known fault was seen.</p>"


def _limits(history: History, n_timesteps: int) -> list[str]:
    """Why silence may not mean health."""
    limits = []
    if has_opposed_sides(history):
        limits.append("The agents play against each other, so their returns are not judged. Score them in cross-play.")
    elif n_timesteps < FEWEST_TIMESTEPS:
        limits.append(f"With fewer than {FEWEST_TIMESTEPS:,} timesteps, the run is too short to judge its return.")
    if n_timesteps and RETURN not in history.columns:
        limits.append("This run has recorded only returns, so most diagnoses have nothing to go by.")
    return limits


def _section(section: Section) -> str:
    heading = f"<h2>{escape(section.title)}</h2>"
    if not section.charts:
        return heading + _note(section.if_empty)
    return f'{heading}{_note(section.guide)}<div class="charts">{"".join(section.charts)}</div>'


def _film(gif: bytes) -> str:
    source = f"data:image/gif;base64,{base64.b64encode(gif).decode()}"
    return f'<h2>Film</h2>{_note("The latest saved model.")}<img alt="The team at play" src="{source}">'


def _table(values: Mapping[str, Any]) -> str:
    rows = (f"<tr><th>{escape(str(key))}</th><td>{escape(str(value))}</td></tr>" for key, value in values.items())
    return f"<table>{''.join(rows)}</table>"


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'
