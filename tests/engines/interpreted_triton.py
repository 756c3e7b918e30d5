"""The engines' own kernels run in Triton's interpreter, which makes some masks integers and then refuses them."""

from types import SimpleNamespace

from triton.runtime import interpreter

_memory = interpreter._interpreter
interpreter._interpreter = SimpleNamespace(
    **vars(_memory)
    | {
        "load": lambda pointers, mask, *others: _memory.load(pointers, mask.astype(bool), *others),
        "store": lambda pointers, values, mask: _memory.store(pointers, values, mask.astype(bool)),
    }
)
