"""What the client must know of each op before it asks the server."""

# `make generate` writes this file from the records in app/ops.

from gradwire._op_types import OpFacts

OPS = {
    "softmax": OpFacts(("out",), (), False),
    "log_softmax": OpFacts(("out",), (), False),
    "softmax_backward": OpFacts(("grad_x",), (), False),
    "log_softmax_backward": OpFacts(("grad_x",), (), False),
    "sparse_softmax": OpFacts(
        ("out", "out_indices"), ("indices", "shape", "grad_out_indices"), False
    ),
    "sparse_log_softmax": OpFacts(
        ("out", "out_indices"), ("indices", "shape", "grad_out_indices"), False
    ),
    "sparse_softmax_backward": OpFacts(
        ("grad_values",), ("indices", "shape", "grad_out_indices"), False
    ),
    "sparse_log_softmax_backward": OpFacts(
        ("grad_values",), ("indices", "shape", "grad_out_indices"), False
    ),
    "segment_softmax": OpFacts(("out",), ("segment_ids",), False),
    "segment_reduce": OpFacts(("out", "out_ids", "out_counts"), ("segment_ids",), True),
    "gather": OpFacts(("out",), ("index",), True),
    "take": OpFacts(("out",), ("index",), True),
    "scatter": OpFacts(("out",), ("index",), True),
    "tensordot": OpFacts(("out",), (), False),
    "tensormmul": OpFacts(("out",), (), False),
    "matmul": OpFacts(("out",), (), False),
    "add": OpFacts(("out",), (), True),
    "multiply": OpFacts(("out",), (), True),
    "divide": OpFacts(("out",), (), True),
    "pow": OpFacts(("out",), (), True),
    "where": OpFacts(("out",), ("condition",), True),
    "relu": OpFacts(("out",), (), True),
    "leaky_relu": OpFacts(("out",), (), False),
    "elu": OpFacts(("out",), (), False),
    "tanh": OpFacts(("out",), (), False),
    "sigmoid": OpFacts(("out",), (), False),
    "exp": OpFacts(("out",), (), False),
    "log": OpFacts(("out",), (), False),
    "sqrt": OpFacts(("out",), (), False),
    "dropout": OpFacts(("out",), (), False),
    "sum": OpFacts(("out",), (), True),
    "mean": OpFacts(("out",), (), True),
    "reshape": OpFacts(("out",), (), True),
    "transpose": OpFacts(("out",), (), True),
    "concat": OpFacts(("out",), (), True),
    "cast": OpFacts(("out",), (), True),
    "stop_gradient": OpFacts(("out",), (), True),
}
