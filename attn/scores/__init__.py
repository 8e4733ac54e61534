"""Users' score functions: tracing them into an `Expression`, and evaluating or printing that for each backend."""
