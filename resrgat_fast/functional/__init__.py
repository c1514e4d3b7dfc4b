"""The public ops. Each checks its caller's arguments, prepares the graph, and calls `ops`."""
