"""Properties of all plots: compact, escaped, deterministic, and without side effects on Matplotlib."""

import inspect
import re
import warnings
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib import font_manager, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from plot_gallery import build_gallery

from bayesvet.errors import OptionError
from bayesvet.plots import (
    comparison,
    posterior,
    predictive,
    quantities,
    residuals,
    sampler,
    sensitivity,
    text,
)
from bayesvet.plots.style import to_svg

pytestmark = pytest.mark.filterwarnings("error")

MARKUP_LABEL = "_$年^$<b>"
GALLERY = build_gallery(name=MARKUP_LABEL)
WITHOUT_USER_TEXT = {"energy", "elbo"}


@pytest.fixture(scope="module")
def large_gallery():
    return build_gallery(row_count=100_000, draw_count=4000, parameter_count=5000, replicate_count=40)


def render_svg(plot, **options):
    draw, size = plot
    return to_svg(lambda ax: draw(ax=ax), size, **options)


def test_the_gallery_has_every_plot():
    modules = (comparison, posterior, predictive, quantities, residuals, sampler, sensitivity)
    public = {f for m in modules for name, f in inspect.getmembers(m) if name.startswith("plot_")}
    assert public == {draw.func for draw, _ in GALLERY.values()}


@pytest.mark.parametrize("name", GALLERY)
def test_svg_is_self_contained_and_keeps_labels_as_text(name):
    svg = render_svg(GALLERY[name])
    root = ElementTree.fromstring(svg)
    assert {element.tag for element in root.iter()} <= {
        "svg",
        "defs",
        "g",
        "path",
        "use",
        "text",
        "clipPath",
        "rect",
    }
    assert "http" not in svg
    ids = [element.get("id") for element in root.iter() if element.get("id")]
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#([^")]+)', svg)) == set(ids)
    if name not in WITHOUT_USER_TEXT:
        assert any(MARKUP_LABEL in element.text for element in root.iter("text"))


@pytest.mark.parametrize("name", GALLERY)
def test_svg_stays_small_for_large_inputs(large_gallery, name):
    assert len(render_svg(large_gallery[name]).encode()) < 120_000


@pytest.mark.parametrize("name", ["trace", "pairs", "forest", "pareto_k", "shifts", "replicates", "elbo"])
def test_no_text_is_clipped_in_svg(name):
    draw, size = build_gallery(name="a long name for the number of days that a pupil was absent")[name]
    drawn = []
    to_svg(lambda ax: drawn.append(np.ravel(draw(ax=ax))), size)
    figure = drawn[0][0].figure
    figure.draw_without_rendering()
    for ax in drawn[0]:
        for box in (ax.get_tightbbox(), *(note.get_window_extent() for note in ax.texts)):
            assert figure.bbox.padded(1).contains(*box.p0) and figure.bbox.padded(1).contains(*box.p1)


def test_svg_is_independent_of_rc_params():
    first = render_svg(GALLERY["density"])
    with matplotlib.rc_context(
        {"font.size": 30, "text.usetex": True, "axes.grid": True, "svg.fonttype": "path"}
    ):
        before = matplotlib.rcParams.copy()
        assert render_svg(GALLERY["density"]) == first
        assert matplotlib.rcParams.copy() == before


def test_figures_on_one_page_share_no_id():
    page = (
        render_svg(GALLERY["ratio"])
        + render_svg(GALLERY["difference"])
        + render_svg(GALLERY["ratio"], key="again")
    )
    ids = re.findall(r' id="([^"]+)"', page)
    assert len(ids) == len(set(ids)) > 3


def test_text_that_looks_like_markup_is_unchanged():
    names = ['id="a" url(#b) 1.2345', "<script>x</script>", "a\x00b\nc"]
    svg = to_svg(lambda ax: comparison.plot_comparison(names, [0, -1, -2], [0, 1, 1], ax=ax))
    assert {*names[:2], "a b c"} <= {element.text for element in ElementTree.fromstring(svg).iter("text")}


@pytest.mark.parametrize("name", ["rank", "shifts"])
def test_without_ax_a_pyplot_figure_is_made_and_settings_are_kept(name):
    before = matplotlib.rcParams.copy()
    figure = np.ravel(GALLERY[name][0]())[0].figure
    assert pyplot.gcf() is figure
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.canvas.draw()  # MARKUP_LABEL is not valid mathtext, so parsing it would raise.
    pyplot.close(figure)
    assert dict(matplotlib.rcParams.copy(), backend=None) == dict(before, backend=None)


def test_a_wide_legend_does_not_shrink_the_panels_of_a_pyplot_figure():
    axes = GALLERY["rank"][0]()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        axes[0].figure.canvas.draw()
    assert axes[0].get_position().width > 0.2 and axes[3].get_legend().get_window_extent().y0 >= 0
    pyplot.close(axes[0].figure)


def test_supplied_axes_are_used_and_returned():
    ax = Figure().add_subplot()
    assert GALLERY["qq"][0](ax=ax) is ax
    axes = Figure().subplots(2, 4)
    assert list(GALLERY["rank"][0](ax=axes)) == list(axes.flat[:6])
    assert [item.axison for item in axes.flat] == [True] * 6 + [False] * 2
    assert not pyplot.get_fignums()


def test_one_subplot_is_divided_and_its_neighbour_is_unchanged():
    left, right = Figure().subplots(1, 2)
    position = right.get_position()
    panels = GALLERY["elbo"][0](ax=right)
    assert left.figure.axes == [left, *panels] and all(isinstance(panel, Axes) for panel in panels)
    assert (panels[0].get_position().x0, panels[1].get_position().x1) == pytest.approx(
        (position.x0, position.x1)
    )


def test_the_wrong_number_of_axes_is_refused():
    with pytest.raises(OptionError, match="6 panels"):
        GALLERY["trace"][0](ax=Figure().subplots(2))
    with pytest.raises(OptionError, match="one panel"):
        GALLERY["qq"][0](ax=Figure().subplots(2))


def test_an_installed_chinese_font_is_the_fallback(monkeypatch):
    fonts = [*font_manager.fontManager.ttflist, font_manager.FontEntry(name="Noto Sans CJK SC")]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", fonts)
    assert text.get_font_families.__wrapped__() == ("DejaVu Sans", "Noto Sans CJK SC")


@pytest.mark.parametrize(
    ("ticks", "labels"),
    [
        ([-0.1, 5e-17, 0.1], ["−0.1", "0.0", "0.1"]),
        ([2e-5, 4e-5, 6e-5], ["2e−5", "4e−5", "6e−5"]),
        ([1000.001, 1000.002], ["1,000.001", "1,000.002"]),
        ([1e9, 1.5e9, 2e9], ["1e9", "1.5e9", "2e9"]),
        ([0.01, 1, 1000], ["0.01", "1", "1,000"]),
    ],
)
def test_tick_labels_have_no_shared_offset(ticks, labels):
    assert text.NumberFormatter().format_ticks(ticks) == labels
