"""int8 and bfloat16: their speed, and what they cost in accuracy."""
