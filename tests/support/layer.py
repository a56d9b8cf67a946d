"""The graph attention layer as a program. No imports: the benchmark weighs their memory."""

LAYER = {
    "inputs": ["scores", "h", "source", "target"],
    "steps": [
        {
            "name": "weight",
            "op": "segment_softmax",
            "inputs": {"x": "scores", "segment_ids": "target"},
        },
        {"name": "sent", "op": "gather", "inputs": {"x": "h", "index": "source"}},
        {"name": "messages", "op": "multiply", "inputs": {"a": "weight", "b": "sent"}},
        {
            "name": "pooled",
            "op": "segment_reduce",
            "inputs": {"x": "messages", "segment_ids": "target"},
            "params": {"reduce": "sum", "num_segments": "$nodes"},
        },
    ],
    "outputs": {"out": "pooled"},
}
