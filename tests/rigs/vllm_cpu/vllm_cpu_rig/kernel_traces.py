"""Let Triton's interpreter check the types of each operation once, as a compiler does.

The interpreter runs Triton's whole front end for every operation, which costs far more than the
arithmetic. Here, a call of a built-in or of a `@triton.jit` helper is traced for each signature:
the front end runs as usual, and what it asks of the interpreter becomes a Python function over
numpy arrays. Later calls run that function. A helper that branches on a tensor has no trace, so
it runs line by line, and the calls within it are traced.
"""

import functools
from collections import Counter

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

BUILDER, SEMANTIC = interpreter.interpreter_builder, interpreter.interpreter_semantic
_CALLS_BEFORE_A_TRACE = 2
_READS_THE_GRID = "create_get_program_id", "create_get_num_programs"
# Most of the builder's methods only call one of these: `create_add` calls `binary_op`.
_SHARED_METHODS = {"binary_op", "ternary_op", "cast_impl"}
_LITERALS = bool, int, float, str, type(None), tl.dtype
_REDUCTIONS = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}


class _UntraceableError(Exception):
    pass


def _signature(value, arrays):
    """All that the front end can know of `value`. Its tensors' data are added to `arrays`."""
    kind = type(value)
    if kind is tl.tensor:
        arrays.append(value.handle.data)
        try:
            return value.signature
        except AttributeError:
            data = value.handle.data
            value.signature = f"{value.type} {value.handle.dtype} {data.dtype.char} {data.shape}"
            return value.signature
    if kind is tl.constexpr:
        return kind, _signature(value.value, arrays)
    if isinstance(value, _LITERALS):
        # As text, since 0.0 equals -0.0, and a pointer's type has no hash.
        return kind, value if kind is int else str(value)
    if isinstance(value, (tuple, list)):
        return kind, *[_signature(each, arrays) for each in value]
    if kind is slice:
        return kind, _signature((value.start, value.stop, value.step), arrays)
    raise _UntraceableError


def _tensors(value):
    if isinstance(value, tl.constexpr):
        yield from _tensors(value.value)
    elif isinstance(value, tl.tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for each in value:
            yield from _tensors(each)


def _with_own_handles(value):
    """A copy in which no two tensors share a handle, as two of a later call's may not."""
    if isinstance(value, tl.tensor):
        return tl.tensor(TensorHandle(value.handle.data, value.handle.dtype), value.type)
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))(map(_with_own_handles, value))
    return value


def _tensor(fields, data, dtype):
    handle, tensor = object.__new__(TensorHandle), object.__new__(tl.tensor)
    handle.data, handle.dtype, handle.attr = data, dtype, {}
    tensor.__dict__ = {**fields, "handle": handle}
    return tensor


def _filled(data, shape, dtype):
    result = np.empty(shape, dtype)
    result[...] = data
    return result


class _Trace:
    """It takes the builder's place, passes each call on, and writes a line of source for it."""

    current = None

    def __init__(self, inputs):
        self._scope = {"np": np, "memory": interpreter._interpreter, "Handle": TensorHandle}
        self._scope |= {"tensor": _tensor, "filled": _filled}
        self._names, self._handles, self._lines = {}, [], []
        self._parameters = [self._name(each.handle, f"v{n}") for n, each in enumerate(inputs)]

    def __getattr__(self, name):
        member = getattr(BUILDER, name)
        if not callable(member):
            return member
        if member.__name__ == "<lambda>" and _SHARED_METHODS & {*member.__code__.co_names}:
            return functools.partial(member.__func__, self)
        return functools.partial(self._call, name, member)

    def start(self):
        _Trace.current = SEMANTIC.builder = self

    def stop(self):
        if _Trace.current is self:
            _Trace.current, SEMANTIC.builder = None, BUILDER

    def is_constant(self, handle):
        return self._names.get(id(handle), "").startswith("c")

    def finish(self, result):
        lines = "".join(f" {line}\n" for line in (*self._lines, f"return {self._result(result)}"))
        exec(f"def replay({', '.join(self._parameters)}):\n{lines}", self._scope)
        return self._scope["replay"]

    def reduce(self, operation, tensor, result):
        function = _REDUCTIONS.get(operation.combine_fn.__name__)
        if function is None or id(tensor.handle) not in self._names:
            self.stop()
            return
        data, dtype = result.handle.data, self._constant(result.handle.data.dtype)
        axis, source = self._constant(operation.axis), self._names[id(tensor.handle)]
        reduced = f"{self._constant(function.reduce)}({source}, {axis}, keepdims=True)"
        self._assign(result.handle, f"{reduced}.astype({dtype}).reshape({data.shape})")

    def _call(self, name, method, *args, **kwargs):
        result = method(*args, **kwargs)
        if _Trace.current is not self:
            return result
        handles = [each for each in args if isinstance(each, TensorHandle)]
        lists = [each for each in (*args, result) if isinstance(each, (tuple, list))]
        nests_handles = any(isinstance(each, TensorHandle) for part in lists for each in part)
        is_simple = not (kwargs or nests_handles or "descriptor" in name or name == "create_print")
        if not is_simple or any(id(each) not in self._names for each in handles):
            self.stop()
        elif name in _READS_THE_GRID or not all(map(self.is_constant, handles)):
            source = self._in_numpy(name, args, result) or self._by_the_builder(method, args)
            if result is None:
                self._lines.append(source.removesuffix(".data"))
            else:
                self._assign(result, source)
        elif isinstance(result, TensorHandle):
            self._name(result, self._constant(result.data))
        return result

    def _by_the_builder(self, method, args):
        arguments = (
            f"Handle({self._names[id(each)]}, {self._constant(each.dtype)})"
            if isinstance(each, TensorHandle)
            else self._constant(each)
            for each in args
        )
        return f"{self._constant(method)}({', '.join(arguments)}).data"

    def _in_numpy(self, name, args, result):
        """The builder's commonest methods, less their decisions by type."""
        a, b, c, *_ = *(self._names.get(id(each)) for each in args), None, None, None
        if result is None:
            stores = name == "create_masked_store" and args[2].data.dtype == bool
            return f"memory.store({a}, {b}, {c})" if stores else None
        shape, dtype = result.data.shape, self._constant(result.data.dtype)
        inputs = [each.data for each in args if isinstance(each, TensorHandle)]
        match name:
            case "binary_op" if inputs[0].dtype != bool or "bitwise" in args[2].__name__:
                if args[2](*inputs).dtype == result.data.dtype:
                    return f"{self._constant(args[2])}({a}, {b})"
            case "create_ashr" if {each.dtype.kind for each in inputs} == {"i"}:
                if inputs[0].dtype == inputs[1].dtype == result.data.dtype:
                    return f"{a} >> {b}"
            case "ternary_op" if args[3](*inputs).dtype == result.data.dtype:
                return f"{self._constant(args[3])}({a}, {b}, {c})"
            case "cast_impl" if tl.bfloat16 not in (args[0].dtype.scalar, args[1].scalar):
                return f"{a}.astype({dtype})"
            case "create_bitcast":
                return f"{a}.view({dtype})"
            case "create_expand_dims" | "create_reshape":
                return f"{a}.reshape({shape})"
            case "create_splat" | "create_broadcast":
                return f"filled({a or b}, {shape}, {dtype})"
            case "create_addptr":
                size = np.uint64(max(1, args[0].get_element_ty().primitive_bitwidth // 8))
                if self.is_constant(args[1]):
                    return f"{a} + {self._constant(size * inputs[1].astype(np.uint64))}"
                return f"{a} + {self._constant(np.array([size]))} * {b}.astype(np.uint64)"
            case "create_load" | "create_masked_load" if not b or inputs[1].dtype == bool:
                mask = b or self._constant(np.ones(shape, bool))
                other = c or self._constant(np.zeros_like(result.data))
                return f"memory.load({a}, {mask}, {other}, {dtype})"
        return None

    def _result(self, value):
        if isinstance(value, tl.tensor) and id(value.handle) in self._names:
            _signature(value, [])
            fields, dtype = self._constant(vars(value).copy()), self._constant(value.handle.dtype)
            return f"tensor({fields}, {self._names[id(value.handle)]}, {dtype})"
        if type(value) is tuple:
            return f"({''.join(f'{self._result(each)},' for each in value)})"
        if isinstance(value.value if isinstance(value, tl.constexpr) else value, _LITERALS):
            return self._constant(value)
        raise _UntraceableError

    def _assign(self, handle, source):
        self._lines.append(f"{self._name(handle, f'v{len(self._handles)}')} = {source}")

    def _name(self, handle, name):
        self._handles.append(handle)  # so that no other object gets its id
        self._names[id(handle)] = name
        return name

    def _constant(self, value):
        self._scope[name := f"c{len(self._scope)}"] = value
        return name


def _traced(function):
    replays, calls = {}, Counter()

    def call(*args, **kwargs):
        if _Trace.current:
            return function(*args, **kwargs)
        arrays = []
        try:
            key = tuple([_signature(each, arrays) for each in args])
            if kwargs:
                key += tuple([(name, _signature(each, arrays)) for name, each in kwargs.items()])
        except _UntraceableError:
            return function(*args, **kwargs)
        if replay := replays.get(key):
            return replay(*arrays)
        calls[key] += 1
        if calls[key] != _CALLS_BEFORE_A_TRACE + 1:
            return function(*args, **kwargs)
        args, values = _with_own_handles((args, [*kwargs.values()]))
        trace = _Trace(_tensors((args, values)))
        trace.start()
        try:
            result = function(*args, **dict(zip(kwargs, values, strict=True)))
            if _Trace.current is trace:
                replays[key] = trace.finish(result)
        except _UntraceableError:
            pass
        finally:
            trace.stop()
        return result

    return call


def _ending_traces(read):
    """What follows a read of a tensor's value holds for that value alone."""

    def call(tensor):
        trace, is_scalar = _Trace.current, tensor.handle.data.size == 1  # any block is true
        if trace and is_scalar and not trace.is_constant(tensor.handle):
            trace.stop()
        return read(tensor)

    return call


def _patch_the_language_once():
    """The interpreter would patch Triton's language at each call, and restore it at each launch."""
    patch, patch_tensor, modules = interpreter._patch_lang, interpreter._patch_lang_tensor, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    def patch_builtin(owner, name, member, _builder, _scope):
        def builtin(*args, _semantic=None, **kwargs):
            return member(*args, **kwargs, _semantic=SEMANTIC)

        setattr(owner, name, _traced(builtin))

    def patch_reads(tensor, scope):
        patch_tensor(tensor, scope)
        tensor.__bool__, tensor.__index__ = map(_ending_traces, (tensor.__bool__, tensor.__index__))

    interpreter._patch_lang, interpreter._patch_attr = patch_once, patch_builtin
    interpreter._patch_lang_tensor = patch_reads


def _launch_in_place():
    """The interpreter would copy each tensor to the host and back, and here all are there."""
    convert = interpreter._implicit_cvt

    def convert_unwatched(argument):
        with torch._C.DisableTorchFunction():
            return convert(argument)

    interpreter._implicit_cvt = convert_unwatched
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


def install():
    tl.pointer_type.__hash__ = lambda kind: hash(kind.name)  # vLLM casts to one, in a trace
    _patch_the_language_once()
    _launch_in_place()
    call_helper, reduce = interpreter.InterpretedFunction.__call__, interpreter.ReduceOps.apply_impl

    def call(helper, *args, **kwargs):
        if "traced" not in vars(helper):
            helper.traced = _traced(functools.partial(call_helper, helper))
        return helper.traced(*args, **kwargs)

    def reduce_in_a_trace(operation, tensors):
        result = reduce(operation, tensors)
        if _Trace.current:
            _Trace.current.reduce(operation, tensors[0], result)
        return result

    interpreter.InterpretedFunction.__call__ = call
    interpreter.ReduceOps.apply_impl = reduce_in_a_trace
