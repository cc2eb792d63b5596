"""A chat reply: its format, and the parser that splits it into reasoning, content and calls."""
