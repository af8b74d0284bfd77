"""Tools for learning: a model's summary, a check of your own operator, and a page that explains."""
