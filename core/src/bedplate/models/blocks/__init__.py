"""The parts that decoders are put together from. Their weights' fields have canonical names."""
