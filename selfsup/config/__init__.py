"""Finding, loading and checking configs."""
