"""A fit as HTML: a table for notebooks, and a self-contained report page."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from os import PathLike

from jagslite.errors import Error, UsageError
from jagslite.extras import import_optional_module
from jagslite.output_files import write_atomically
from jagslite.results.convergence import WARNING_ESS, WARNING_RHAT, check_convergence
from jagslite.results.draws import Draws, Names, convert_to_name_list
from jagslite.results.methods.base import DEFAULT_QUANTILES, FitBase
from jagslite.results.plotting.dispatch import resolve_plot
from jagslite.results.plotting.figures import DOTS_PER_INCH, PlotFunction, render_data_url
from jagslite.results.summary import build_summary, format_summary_cells
from jagslite.warning_context import collect_warnings

_MAX_ROWS = 1000
_CRITERIA = "dic", "waic", "loo"
_DEFAULT_CRITERIA = "dic", "waic"  # neither fits the model again
_MAX_CRITERION_VALUES = 50_000_000  # observations times draws, for the default criteria
_STYLE = f"""
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; background: white;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ margin-top: 2rem; border-bottom: 1px solid #ddd }}
.scroll {{ overflow: auto; max-height: 36rem }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: .15rem .7rem; text-align: right; white-space: nowrap }}
thead th {{ position: sticky; top: 0; background: #e8edf2 }}
tbody th {{ text-align: left }}
tbody tr:nth-child(even) {{ background: #f6f8fa }}
pre {{ background: #f6f8fa; padding: 1rem; overflow-x: auto; tab-size: 4 }}
img {{ max-width: 100%; zoom: {100 / DOTS_PER_INCH:.2f} }}
"""
_WARNING_STYLE = "border-left: 4px solid #d9730d; padding: .2em .8em"


def render_overview(fit: Draws, names: Names, max_rows: int) -> str:
    """Return HTML with the size of `fit`, its convergence warnings and `max_rows` summary rows."""
    table = build_summary(fit, names, DEFAULT_QUANTILES, max_rows + 1)
    parts = [f"<p>{fit.chains} chain{'s' * (fit.chains != 1)} of {fit.draws} draws.</p>"]
    parts += map(_render_warning, check_convergence(fit))
    parts.append(
        f'<div class="scroll">{format_summary_cells(table[:max_rows]).to_html(border=0)}</div>'
    )
    if len(table) > max_rows:
        parts.append(f"<p>The first {max_rows} rows; <code>summary()</code> gives them all.</p>")
    return "\n".join(parts)


def write_report(
    fit: FitBase, path: str | PathLike[str], title: str, names: Names, criteria: Names
) -> None:
    """Write the summary, plots, model text and sampling plan of `fit` to the HTML file `path`."""
    import_optional_module("matplotlib", "plot")
    names = None if names is None else convert_to_name_list(names)
    criteria = _select_criteria(fit, criteria)
    sections = [("Run", _render_settings(fit)), ("Summary", render_overview(fit, names, _MAX_ROWS))]
    if criteria:
        paragraphs = [_render_criterion(fit, name) for name in criteria]
        sections.append(("Information criteria", "\n".join(paragraphs)))
    sections += [
        (heading, _render_image(heading, plot_function))
        for heading, plot_function in _iterate_plots(fit, names)
    ]
    if fit.run:
        sections.append(("Model", f"<pre>{escape(fit.run.tree.text)}</pre>"))
        sections.append(("Samplers", f"<pre>{escape(str(fit.run.plan))}</pre>"))
    body = "\n".join(f"<h2>{heading}</h2>\n{content}" for heading, content in sections)
    page = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{escape(title)}</h1>
{body}
</body>
</html>
"""
    with write_atomically(path) as file:
        file.write_text(page, encoding="utf-8")


def _iterate_plots(fit: FitBase, names: Names) -> Iterator[tuple[str, PlotFunction]]:
    yield "Traces", resolve_plot(fit, "trace", names, {})
    yield "Intervals", resolve_plot(fit, "forest", names, {})
    if len(fit.select_elements(names, limit=2)) > 1:
        yield "Pairs", resolve_plot(fit, "pairs", names, {})
    yield "Autocorrelation", resolve_plot(fit, "autocorrelation", names, {})
    if fit.run:
        if fit.run.get_observed_values():
            yield "Posterior predictive check", resolve_plot(fit, "predictive", None, {})
        yield "Graph", resolve_plot(fit, "graph", None, {})


def _render_settings(fit: FitBase) -> str:
    rows = {}
    if fit.run:
        seed, version, warmup = fit.run.get_settings()
        rows["Version"] = f"jagslite {version}" if version else "not recorded"
        rows["Seed"] = str(seed) if seed is not None else "not set" if version else "not recorded"
        rows["Warm-up"] = f"{warmup} iterations in each chain"
    rows["Chains"] = str(fit.chains)
    rows["Draws"] = f"{fit.draws} in each chain, with thin = {fit.iterations.step}"
    rows["Convergence criteria"] = (
        f"a warning if R-hat exceeds {WARNING_RHAT}, an effective sample size is below "
        f"{WARNING_ESS}, or transitions diverge"
    )
    return "<ul>" + "".join(f"<li>{k}: {escape(text)}</li>" for k, text in rows.items()) + "</ul>"


def _select_criteria(fit: FitBase, criteria: Names) -> list[str]:
    if criteria is None:
        observed = fit.run.get_observed_values().values() if fit.run else ()
        value_count = sum(values.size for values in observed) * fit.chains * fit.draws
        return list(_DEFAULT_CRITERIA) if 0 < value_count <= _MAX_CRITERION_VALUES else []
    selected = convert_to_name_list(criteria)
    for name in selected:
        if name not in _CRITERIA:
            raise UsageError(f"`criteria` takes {', '.join(_CRITERIA)}, not {name!r}")
    return selected


def _render_criterion(fit: FitBase, name: str) -> str:
    """Return the result of the method `name` of `fit`, with its warnings."""
    try:
        with collect_warnings() as collected:
            text = str(getattr(fit, name)())
    except Error as error:  # the report is still written without this criterion
        return f"<p>{name.upper()} was not computed: {_format_code_spans(error.cause)}.</p>"
    return "\n".join([f"<p>{escape(text)}</p>", *(_render_warning(m) for m, _ in collected)])


def _render_warning(message: str) -> str:
    return f'<p style="{_WARNING_STYLE}">{_format_code_spans(message)}</p>'


def _render_image(description: str, plot_function: PlotFunction) -> str:
    try:
        return f'<img alt="{description}" src="{render_data_url(plot_function)}">'
    except Error as error:  # the report is still written without this plot
        return f"<p>Not plotted: {_format_code_spans(error.cause)}.</p>"


def _format_code_spans(text: str) -> str:
    """Return `text` as escaped HTML, with spans in backticks as <code> elements."""
    parts = escape(text).split("`")
    return "".join(f"<code>{part}</code>" if k % 2 else part for k, part in enumerate(parts))
