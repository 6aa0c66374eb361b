"""Fills in the pages' templates, and draws their charts with matplotlib."""

import base64
import io
from collections.abc import Mapping, Sequence

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from sb3_marl.diagnostics.diagnoses import FEWEST_TIMESTEPS, diagnose
from sb3_marl.diagnostics.history import RETURN, History
from sb3_marl.diagnostics.numbers import SUMMARY_HEADER
from sb3_marl.diagnostics.trends import has_opposed_sides
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.report.sections import COLOURS, GREY, Chart, Charts

OWN_NAME = "this run"
_STYLE = {
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "font.size": 7.5,
    "lines.linewidth": 1.1,
    "xtick.color": "#595959",
    "ytick.color": "#595959",
    "ytick.major.size": 0,
    "svg.hashsalt": "sb3-marl",  # Otherwise each drawing gets random ids.
}


def report_page(
    folder: RunFolder, history: History, results: Mapping[str, Evaluation], film: bytes | None, left_out: Sequence[str]
) -> str:
    """:param results: by name, of the teams that have played the same episodes.
    :param film: a GIF.
    :param left_out: a sentence for each part that could not be made.
    """
    arguments = folder.arguments()
    settings = folder.settings()
    n_timesteps = int(history.columns["timesteps"].max(initial=0))
    last_timestep = max(n_timesteps, history.evaluation_timesteps.max(initial=1))
    summaries = [result.summaries() for result in results.values()]
    return render(
        "page.html",
        last_timestep,
        arguments=arguments,
        settings=settings,
        rows=arguments | settings,
        n_timesteps=n_timesteps,
        n_agents=len(history.by_agent("ep_rew")),
        most_agents=len(COLOURS),
        diagnoses=diagnose(history),
        notes=[*_caveats(history, n_timesteps), *left_out],
        results=results,
        own=results.get(OWN_NAME),
        summaries=summaries,
        info_keys=dict.fromkeys(key for own in summaries for key in own),
        summary_header=SUMMARY_HEADER,
        charts=Charts(history),
        film=film,
    )


def render(template: str, last_timestep: float, **values: object) -> str:
    """:param last_timestep: where the charts end."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    templates.filters["thousands"] = "{:,}".format
    with matplotlib.style.context(_STYLE, after_reset=True):
        return templates.get_template(template).render(svg_of=lambda chart: _svg_of(chart, last_timestep), **values)


def _caveats(history: History, n_timesteps: int) -> list[str]:
    """Why a run may be at fault although no diagnosis says so."""
    caveats = []
    if has_opposed_sides(history):
        caveats.append("The agents play against each other, so their returns are not judged. Score them in cross-play.")
    elif history.has_limits:
        caveats.append("Under cost_limits, the return and the values are not judged, since both give way to the costs.")
    elif n_timesteps < FEWEST_TIMESTEPS:
        caveats.append(f"With fewer than {FEWEST_TIMESTEPS:,} timesteps, the run is too short to judge its return.")
    if n_timesteps and RETURN not in history.columns:
        caveats.append("This run has recorded only returns, so most diagnoses have nothing to go by.")
    return caveats


def _svg_of(chart: Chart, last_timestep: float) -> bytes:
    figure = Figure((3.6, 2.0))
    axes = figure.add_axes((0.145, 0.11, 0.805, 0.85), xlim=(0, last_timestep))
    axes.update_datalim([(0, y) for y in chart.y_range])
    for line in chart.lines:
        line.draw(axes, most_markers=25)
    axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda tick, _: _short(tick))
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _short(number: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if unit <= abs(number) < 1000 * unit:
            return f"{number / unit:.6g}{suffix}"
    return f"{number:.6g}"
