"""Files and DataFrames, as named columns of numbers, dates and labels."""
