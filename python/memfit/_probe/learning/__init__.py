"""Has a trial take the paths of a long run that learns. See docs/values.md. Only `tensors` needs torch."""
