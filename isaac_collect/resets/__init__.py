"""Reset inputs, and the datasets they come from."""
