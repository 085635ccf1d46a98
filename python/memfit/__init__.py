"""memfit: the largest batch that fits a GPU, and where its memory goes."""

__all__: list[str] = []
