"""The terms `ar` and `unstr`: their times and series, their parameters, and forecasts from them."""
