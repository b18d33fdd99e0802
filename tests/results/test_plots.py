import itertools
import re

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text

import jagslite
from jagslite import cli
from jagslite.errors import UsageError
from jagslite.language import parse_text
from jagslite.results.plotting import plots
from jagslite.results.plotting.distributions import find_support
from jagslite.results.plotting.plates import Plate, build_diagram, iterate_items, list_nodes

pytestmark = pytest.mark.filterwarnings("error")

GROWTH = """model {
  for (i in 1:N) {
    z[i, 1] <- 1
    for (j in 2:T) { z[i, j] ~ dbern(z[i, j - 1] * s); y[i, j] ~ dnorm(a[i] * x[j] * z[i, j], 1) }
  }
  for (k in 1:N) { a[k] ~ dnorm(0, 1) T(floor, ) }
  s ~ dunif(0, 1)
}"""


@pytest.mark.parametrize("kind", ["trace", "histogram", "forest", "pairs", "autocorrelation"])
def test_plots_escape_labels_and_accept_degenerate_draws(build_fit_from_arrays, tmp_path, kind):
    b = np.random.default_rng(0).normal(size=(2, 60, 4))
    b[:, :, 1], b[:, :, 2], b[0, 3, 3] = 0.5, b[:, :, 2] > 0, np.inf
    fit = build_fit_from_arrays(b=b, labels={"b": (("$5_$", "x", "y", "z"),)})
    figure = fit.plot(kind, path=tmp_path / "plot.png")
    assert r"b[\$5_\$]" in {text.get_text() for text in figure.findobj(Text)}
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_default_plot_shows_each_chain_in_pyplot(normal_mean, y):
    fit = normal_mean(y)
    figure = fit.plot()
    np.testing.assert_array_equal([line.get_ydata() for line in figure.axes[0].lines], fit["mu"])
    assert figure is pyplot.gcf()
    pyplot.close(figure)


def test_large_fit_plots_small_monitors_first_with_a_note(build_fit_from_arrays, tmp_path):
    b = np.random.default_rng(0).normal(size=(2, 20, 500))
    figure = build_fit_from_arrays(b=b, s=b[:, :, 0]).plot("forest", path=tmp_path / "plot.svg")
    assert figure.get_suptitle().startswith("40 of 501")
    assert figure.axes[0].get_yticklabels()[0].get_text() == "s"


def test_invalid_plot_arguments_raise_usage_error(normal_mean, y, tmp_path):
    fit = normal_mean(y)
    with pytest.raises(UsageError, match="kinds are trace"):
        fit.plot("mu")
    with pytest.raises(UsageError, match="must end in"):
        fit.plot("forest", path=tmp_path / "plot.doc")
    with pytest.raises(UsageError, match="not observed"):
        fit.plot("predictive", "mu")


def test_diagram_matches_model_structure():
    root = build_diagram(parse_text(GROWTH), {"y"})
    nodes = {node.label: node for node in list_nodes(root)}
    parents = {name: {parent.label for parent in node.parents} for name, node in nodes.items()}
    assert (parents["y"], parents["z"], parents["a"]) == ({"a", "x", "z"}, {"z", "s"}, {"floor"})
    assert [nodes[name].kind for name in "yzx"] == ["observed", "stochastic", "data"]
    plates = [item for item in iterate_items(root) if isinstance(item, Plate)]
    members = sorted("".join(sorted(node.label for node in list_nodes(plate))) for plate in plates)
    assert members == ["afloorsxyz", "ayz", "x", "yz"]
    for plate in plates:
        for a, b in itertools.combinations(plate.members, 2):
            gap = a.center - b.center
            assert 2 * abs(gap.real) > a.width + b.width or 2 * abs(gap.imag) > a.height + b.height


def test_report_is_self_contained_and_escapes_text(normal_mean, y, tmp_path):
    normal_mean(y).report(tmp_path / "report.html", title="<script>")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 5
    assert not re.search("<script>|<b>|<draw>", page)
    assert "&lt;b&gt;flat" in page


def test_notebook_html_is_truncated_and_escaped(build_fit_from_arrays):
    b = np.random.default_rng(0).normal(size=(2, 100, 100))
    b[:, :, 0] = b[:, :, 0].cumsum(axis=1)
    page = build_fit_from_arrays(b=b, labels={"b": (("<i>",),)})._repr_html_()
    assert "<i>" not in page
    assert "not converged for <code>b[&lt;i&gt;]" in page
    assert "b[40]" in page
    assert "b[41]" not in page


def test_small_sample_density_decays_beyond_its_range(build_fit_from_arrays):
    draws = np.random.default_rng(1).normal([[0], [3]], 1, (2, 30))
    figure = build_fit_from_arrays(a=draws).plot()
    grid, density = figure.axes[1].get_lines()[0].get_data()
    pyplot.close(figure)
    assert grid[-1] > draws[0].max() + 1 and density[-1] < 0.02 * density.max()


@pytest.mark.parametrize(
    "kind", ["trace", "histogram", "forest", "pairs", "autocorrelation", "predictive", "graph"]
)
def test_plot_into_supplied_axes_leaves_the_figure_unchanged(normal_mean, y, kind):
    figure = Figure(figsize=(5, 4))
    target, other = figure.subplots(1, 2)
    assert normal_mean(y).plot(kind, axes=target) is figure
    assert any(axes.has_data() for axes in [target, *target.child_axes])
    assert not other.has_data()
    assert figure.axes == [target, other]
    assert tuple(figure.get_size_inches()) == (5, 4)


def test_histogram_pools_chains_and_keeps_a_point_mass_apart(build_fit_from_arrays):
    rng = np.random.default_rng(0)
    draws = rng.normal(3, 0.3, (2, 500)) * (rng.random((2, 500)) < 0.6)
    fit, axes = build_fit_from_arrays(b=draws), Figure().subplots(3)
    fit.plot("histogram", axes=axes[0])
    area = sum(bar.get_width() * bar.get_height() for bar in axes[0].patches)
    assert area == pytest.approx((draws != 0).mean())
    assert axes[0].lines[0].get_xydata().tolist() == [[0, (draws == 0).mean()]]
    fit.plot("trace", axes=axes[1:])
    x, density = axes[2].lines[0].get_data()
    assert density[x < 1].max(initial=0) < 1e-6


def test_histogram_of_integers_shows_their_probabilities(build_fit_from_arrays):
    counts, axes = np.random.default_rng(0).poisson(40, (2, 500)), Figure().subplots()
    build_fit_from_arrays(n=counts.astype(float)).plot("histogram", axes=axes)
    heights = [bar.get_height() for bar in axes.patches]
    np.testing.assert_allclose(heights, np.bincount(counts.ravel())[counts.min() :] / 1000)


def test_rejected_proposals_are_not_point_masses():
    assert not len(find_support(np.random.default_rng(0).normal(size=50).repeat(20)).point_masses)


def test_forest_sorts_and_takes_a_reference_on_a_log_axis(build_fit_from_arrays):
    draws = np.random.default_rng(0).normal([1, -1, 0], 0.1, (2, 50, 3))
    fit, axes = build_fit_from_arrays(d=draws, ratio=np.exp(draws)), Figure().subplots()
    fit.plot("forest", "ratio", axes=axes, reference=1, log_scale=True, sort=True)
    assert [x.get_text() for x in axes.get_yticklabels()] == ["ratio[2]", "ratio[3]", "ratio[1]"]
    assert axes.get_xscale() == "log"
    assert list(axes.lines[-1].get_xdata()) == [1, 1]
    with pytest.raises(UsageError, match=r"`d\[2\]` starts at"):
        fit.plot("forest", "d", log_scale=True)


def test_report_states_the_settings_and_selected_names(tmp_path):
    text = "model { first ~ dnorm(0, 1)  other ~ dnorm(first, 1)  y ~ dnorm(other, 1) }"
    fit = jagslite.sample(text, {"y": 1}, chains=2, warmup=123, seed=77, cores=1)
    fit.report(tmp_path / "report.html", names="first")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for expected in ("Seed: 77", "Warm-up: 123", jagslite.__version__, str(fit.dic()), "WAIC on"):
        assert expected in page
    assert "<th>first</th>" in page
    assert "<th>other</th>" not in page


def test_command_writes_plots_and_validates_them_before_sampling(tmp_path, capsys):
    command = ["example", "road", "--cores", "1", "--plot", "histogram", str(tmp_path / "a.png")]
    assert cli.main([*command, "bins=5"]) == 1
    assert "r_hat" not in capsys.readouterr().out
    assert cli.main([*command, "bin_count=5"]) == 0
    assert (tmp_path / "a.png").exists()


def test_predictive_plot_replicates_only_the_draws_that_it_shows(monkeypatch):
    shapes = {}
    monkeypatch.setattr(
        plots,
        "plot_predictive",
        lambda *x: shapes.update({k: t.values.shape for k, t in x[2].items()}),
    )
    text = "model { m ~ dnorm(0, 1); w ~ dnorm(m, 1); for (i in 1:3) { y[i] ~ dnorm(m, 1) } }"
    jagslite.sample(text, {"w": 1, "y": [0, 1, 2]}, seed=1).plot("predictive", axes=Figure().gca())
    assert shapes == {"w": (4, 1000), "y": (4, 13, 3)}
