"""Extract the text and data from a plot's axes."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch


def create_axes():
    return Figure().add_subplot()


def get_text(axes):
    """Return the notes and legend entries of some axes, as one string."""
    texts = []
    for ax in np.ravel(axes):
        texts += [*ax.texts, *(ax.get_legend().get_texts() if ax.get_legend() else [])]
    return " | ".join(" ".join(text.get_text().split()) for text in texts)


def get_points(ax, colour=None):
    """Return the (x, y) of all unconnected markers, or of those with the given `colour`."""
    lines = [
        line for line in ax.lines if line.get_linestyle() == "None" and colour in (None, line.get_color())
    ]
    return np.concatenate([np.empty((0, 2)), *(line.get_xydata() for line in lines)])


def get_bars(ax):
    """Return the centres and heights of a histogram's bars."""
    heights, edges, _ = next(patch for patch in ax.patches if isinstance(patch, StepPatch)).get_data()
    return (edges[::2] + edges[1::2]) / 2, heights[::2]


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]
