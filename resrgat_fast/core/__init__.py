"""What every other folder may import: a graph's layout, dtypes, checks and private names."""
