"""Looking inside a model: statistics, plots, and a check of its derivatives."""
