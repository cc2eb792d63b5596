"""FP8 on the card's own ops, from a checkpoint or from Neural Compressor's files."""
