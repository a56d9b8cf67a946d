"""The ops, for use inside a function that `Client.trace` turns into a program."""

# `make generate` writes this file from the records in app/ops.

from gradwire._gradients import grad as grad
from gradwire._traced import TRACED_OPS as _OPS

softmax = _OPS.softmax
log_softmax = _OPS.log_softmax
softmax_backward = _OPS.softmax_backward
log_softmax_backward = _OPS.log_softmax_backward
sparse_softmax = _OPS.sparse_softmax
sparse_log_softmax = _OPS.sparse_log_softmax
sparse_softmax_backward = _OPS.sparse_softmax_backward
sparse_log_softmax_backward = _OPS.sparse_log_softmax_backward
segment_softmax = _OPS.segment_softmax
segment_reduce = _OPS.segment_reduce
gather = _OPS.gather
take = _OPS.take
scatter = _OPS.scatter
tensordot = _OPS.tensordot
tensormmul = _OPS.tensormmul
matmul = _OPS.matmul
add = _OPS.add
multiply = _OPS.multiply
divide = _OPS.divide
pow = _OPS.pow
where = _OPS.where
relu = _OPS.relu
leaky_relu = _OPS.leaky_relu
elu = _OPS.elu
tanh = _OPS.tanh
sigmoid = _OPS.sigmoid
exp = _OPS.exp
log = _OPS.log
sqrt = _OPS.sqrt
dropout = _OPS.dropout
sum = _OPS.sum
mean = _OPS.mean
reshape = _OPS.reshape
transpose = _OPS.transpose
concat = _OPS.concat
cast = _OPS.cast
stop_gradient = _OPS.stop_gradient
