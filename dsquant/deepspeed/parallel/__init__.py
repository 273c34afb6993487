"""A dsquant optimizer under tensor, pipeline and expert parallelism."""
