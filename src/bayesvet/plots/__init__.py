"""Matplotlib plots of arrays, independent of models and fits.

| module        | plots                                                                          |
|---------------|-------------------------------------------------------------------------------|
| `sampler`     | trace, rank, autocorrelation, energy, ELBO trace                              |
| `posterior`   | forest (credible intervals), pairs                                            |
| `effects`     | curves with bands over the data, intervals of estimates, caterpillar          |
| `predictive`  | data beside replicates, density and ECDF overlays, rootogram, bars, intervals |
| `quantities`  | a test quantity: histogram, 45-degree scatter, difference, ratio              |
| `residuals`   | residuals (plain, binned, by group), Q-Q, PIT                                 |
| `comparison`  | Pareto k, elpd differences, pointwise differences, Bayes factor curve         |
| `sensitivity` | power-scaling, shifts under alternatives, temperature                         |

Every `plot_*` function takes `ax=` and returns the axes that it drew on. One with several panels returns a
flat array of axes, and takes either an array of axes or a single one, which it subdivides into
panels. Without `ax` the figure comes from pyplot. `style.to_svg` turns any of them into inline SVG.

Figure sizes in inches for `to_svg`: its default for one panel; (6.4, 1.6 + 0.95 per panel) for a trace; (6.4, 4.4)
for two rows of panels; (6.4, 6.1) for pairs of four parameters; `style.rows_size` for labelled rows.
"""
