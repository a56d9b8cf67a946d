"""Thrift's compact protocol, in which Parquet writes its footer and its page headers."""

from typing import Any

# By field number. Only integers, lists and structs have a value here.
Struct = dict[int, Any]

# What reading raises, and what using a struct with the wrong fields does.
FAULTS = (ValueError, LookupError, TypeError)

_STOP, _TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET = range(11)
_STRUCT = 12
_BITS = {_I16: 16, _I32: 32, _I64: 64}
_SKIPPED_BYTES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}
_LONG_LIST = 15
_DEEPEST = 16


class Cursor:
    def __init__(self, data: memoryview, position: int = 0) -> None:
        if position < 0:
            raise ValueError("a negative offset")
        self._data, self.position = data, position

    def skip(self, count: int) -> None:
        self.position += count
        if self.position > len(self._data):
            raise ValueError("past the end")

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def _unsigned(self, bits: int) -> int:
        value = 0
        for shift in range(0, bits, 7):
            byte = self._byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80 and value >> bits == 0:
                return value
        raise ValueError("a number that is too long")

    def _value(self, kind: int, depth: int) -> Any:
        if kind in _BITS:
            value = self._unsigned(_BITS[kind])
            return (value >> 1) ^ -(value & 1)
        if depth > _DEEPEST:
            raise ValueError("nested too deeply")
        if kind == _STRUCT:
            return self.struct(depth + 1)
        if kind in (_LIST, _SET):
            count, item = divmod(self._byte(), 16)
            count = self._unsigned(32) if count == _LONG_LIST else count
            return [self._value(item, depth + 1) for _ in range(count)]
        self.skip(self._unsigned(32) if kind == _BINARY else _SKIPPED_BYTES[kind])
        return None

    def struct(self, depth: int = 0) -> Struct:
        fields: Struct = {}
        number = 0
        while (head := self._byte()) != _STOP:
            step, kind = divmod(head, 16)
            number = number + step if step else self._value(_I16, depth)
            # PyArrow might believe the other one.
            if number in fields or number >= 1 << 15:
                raise ValueError("a repeated field")
            # In a struct, a boolean is all in its type.
            fields[number] = None if kind in (_TRUE, _FALSE) else self._value(kind, depth)
        return fields


def size(fields: Struct, number: int) -> int:
    value = fields[number]
    if type(value) is not int or value < 0:
        raise ValueError("no size")
    return value
