"""How far rounding alone can move a model's results. It works on the imported graph, and never on generated code."""
