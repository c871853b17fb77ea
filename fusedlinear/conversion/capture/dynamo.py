"""Every use of Dynamo's internals: trace one frame, apart from torch.compile's caches, limits and settings.

torch.compile hooks the interpreter and keeps its results on the user's code objects. We call the tracer
beneath it, and keep the rewritten bytecode and its guards ourselves.
tests/conversion/test_dynamo_internals.py pins what this assumes.
"""

from __future__ import annotations

import copy
import functools
import gc
import logging
import os
import random
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo import config, convert_frame, guards, output_graph, pgo, side_effects, source, utils
from torch._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.variables import builder, functions, user_defined
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr as function_modes
from torch._guards import CompileContext, compile_context
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import _config as shape_config

from fusedlinear.conversion.private import LEAVE_VMAP, unbatched
from fusedlinear.integration.dispatch import run_in_graph

LOCK = convert_frame.compile_lock
MOST_NODES = 2000  # a sampler's loop would be unrolled, at several milliseconds an operation
# Function modes are off during a trace. torch 2.11 sees to that itself, and it must not be done twice.
_TRACER_HIDES_MODES = "torch_function_mode_stack_state_mgr" in convert_frame.trace_frame.__code__.co_names
_CACHED_FUNCTION = type(functools.cache(len))
_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
# These update their running statistics or their table without telling autograd.
_UNCOUNTED_WRITERS = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
# What `vmap` leaves in a graph. These work in eager code as they do under a compiler.
_VMAP_CALLS = (
    *("lazy_load_decompositions", "_vmap_increment_nesting", "_vmap_decrement_nesting"),
    *("_add_batch_dim", LEAVE_VMAP),
)

SETTINGS = {
    # Guard everything. By default Dynamo assumes that these do not change.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_recursive_dict_tags_for_guards": False,
    # Leave to Python whatever Dynamo would translate into something slightly different.
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "enable_dynamo_decompositions": False,
    "capture_autograd_function": False,  # its traced backward pass has no second derivative
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "trace_autograd_ops": False,
    "nested_graph_breaks": False,
    "replay_side_effects": True,
    "capture_profiler_record_function": True,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": set(),
    "ignore_logger_methods": set(),
    # A size or a number becomes symbolic once it has changed.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "specialize_int": False,
    "specialize_float": False,
    "allow_unspec_int_on_nn_module": True,
    "force_parameter_static_shapes": True,
    "record_runtime_overhead": False,
}

torch.compiler.allow_in_graph(run_in_graph)


class Trace(NamedTuple):
    code: CodeType  # calls the graph, then makes the function's side effects and its result
    check: Callable[[dict[str, Any]], bool]  # of a frame's variables: whether `code` is right for them
    guarded_objects: list[object]  # known by their ids, so `check` is void once one has died
    remove_globals: list[Callable[[], None]]  # those that `code` needs, and that Dynamo has added
    graph_break: str | None  # why the trace stops before the function's end
    continuations: dict[str, FunctionType]  # what `code` calls after that, by their global names
    user_code: list[CodeType]  # of each traced function that is not torch's or ours, outermost first
    methods: list[tuple[object, str]]  # attributes that lead to the traced methods, which `check` ignores
    read: dict[str, object]  # each value from outside the function, by its expression as in `origin`


class _Guards(guards.CheckFunctionManager):
    def __init__(self, code: CodeType, output: Any) -> None:
        self.known_by_id: list[object] = []
        super().__init__(code, output)

    def id_ref(self, obj: object, obj_str: str) -> int:
        """Dynamo's own would register a finaliser, and with it keep all of this alive as long as `obj`."""
        with suppress(TypeError):  # None, for one, has no weak references and never dies
            self._weakrefs.setdefault(id(obj), weakref.ref(obj))
            self.known_by_id.append(obj)
        return id(obj)


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the warnings and the log records of this thread."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    loggers = [each for name, each in [*logging.root.manager.loggerDict.items()] if name.startswith("torch")]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    with ExitStack() as stack:
        for handler in handlers:
            handler.addFilter(from_another_thread)
            stack.callback(handler.removeFilter, from_another_thread)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


@contextmanager
def collected() -> Iterator[None]:
    """Free the block's reference cycles at its end. Dynamo's would keep a deleted model alive."""
    was_enabled = gc.isenabled()
    gc.disable()  # so that they all stay in the youngest generation, which is quick to collect
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def _is_users(definition: object) -> bool:
    return (getattr(definition, "__module__", None) or "").partition(".")[0] not in ("torch", "fusedlinear")


def _objection_to_node(tracer: Any, *_: object) -> str | None:
    return f"it has more than {MOST_NODES} operations" if len(tracer.graph.nodes) > MOST_NODES else None


def _objection_to_value(_: object, value: object, *__: object) -> str | None:
    """Values that Dynamo mishandles: it reorders random draws, bypasses caches and bakes in the rest."""
    if isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter):
        return "it reads a tensor of a subclass"  # the graph would apply its overrides a second time
    if value is os.environ or value is os.getenv:
        return "it reads the environment"
    if isinstance(value, deque) and value.maxlen is not None:
        return "it uses a deque of bounded length"
    owner = value.__self__ if isinstance(value, (MethodType, BuiltinMethodType)) else value
    if owner is random.Random or isinstance(owner, random.Random):
        return "it draws from Python's random module"
    if isinstance(value, _CACHED_FUNCTION) and _is_users(value):
        return "it calls a function that has a cache"
    function = value.__func__ if isinstance(value, MethodType) else value
    if (
        isinstance(function, FunctionType)
        and "_dynamo_marked_constant" in vars(function)
        and _is_users(function)
    ):
        return "it calls a function marked with assume_constant_result"
    return None


def _objection_to_store(_: object, target: object, *__: object) -> str | None:
    """Dynamo would go on reading the old value through an instance."""
    return "it assigns to a class" if isinstance(target, user_defined.UserDefinedClassVariable) else None


@contextmanager
def _supervised() -> Iterator[dict[str, object]]:
    """End the trace where Dynamo would take too long, or would not do what Python does.

    Collects each value that the trace reads, by its expression.
    """
    objections: list[str] = []
    read: dict[str, object] = {}

    def on_reading(reader: Any, value: object) -> str | None:
        read[reader.source.name] = value
        return _objection_to_value(reader, value)

    def checked(cls: type, name: str, objection: Callable[..., str | None]) -> Any:
        method = getattr(cls, name)

        @functools.wraps(method)
        def check_first(*args: Any, **kwargs: Any) -> Any:
            if found := objection(*args, *kwargs.values()):
                objections.append(found)
                raise RuntimeError(found)
            return method(*args, **kwargs)

        return patch.object(cls, name, check_first)

    with (
        checked(output_graph.SubgraphTracer, "create_node", _objection_to_node),
        checked(builder.VariableBuilder, "_wrap", on_reading),
        checked(functions.UserFunctionVariable, "__init__", _objection_to_value),
        checked(functions.WrapperUserFunctionVariable, "__init__", _objection_to_value),
        checked(side_effects.SideEffects, "store_attr", _objection_to_store),
    ):
        try:
            yield read
        finally:
            if objections:  # Dynamo may have swallowed the error, or wrapped it in its own
                raise RuntimeError(objections[0])


@contextmanager
def _isolated(history: dict[Any, Any]) -> Iterator[None]:
    """Dynamo with our settings, and with none of the state that the user's own compiles build up."""
    states = torch_variables.tracing_state_functions()
    # Code that asks whether it is being compiled must take the branch that it takes without `fuse`.
    eager_answers = {question: False for question, answer in states.items() if answer is True}
    counters = copy.deepcopy(utils.counters)
    with (
        config.patch({name: value for name, value in SETTINGS.items() if hasattr(config, name)}),
        # Sizes that happen to be equal need not stay so.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState, history)),
        patch.object(convert_frame, "initial_global_state", convert_frame.GlobalStateGuard()),
        patch.dict(states, eager_answers),
        compile_context(CompileContext(convert_frame.get_compile_id({}))),
        utils.get_metrics_context(),
        utils.dynamo_timed("fusedlinear_capture"),
        nullcontext() if _TRACER_HIDES_MODES else function_modes,
    ):
        try:
            yield
            history.update(pgo.get_code_state())
        finally:
            utils.counters.clear()
            utils.counters.update(counters)


def _compiled_code() -> list[CodeType]:
    """Each code object that torch.compile has met."""
    return [code for reference in convert_frame.input_codes.seen if (code := reference()) is not None]


def _retire(entry: Any) -> None:
    """One cache entry cannot be removed, but it can be made to fit no call and to count for no recompile."""
    retired = guards.DeletedGuardManagerWrapper("it was compiled for fl.benchmark")
    # The limit counts entries that were made for the objects in the frame, and no frame has this one.
    retired.id_matched_objs = {"": weakref.ref(torch)}
    entry.guard_manager.extra_state.invalidate(entry, retired)


@contextmanager
def compiles_forgotten() -> Iterator[None]:
    """Undo what torch.compile learns in the block. `torch.compiler.reset` would drop earlier work too."""
    earlier = {id(code): (code, _debug_get_cache_entry_list(code)) for code in _compiled_code()}
    # At its limit a function is never compiled again, so the user's entries must not bring us to it.
    limit = config.recompile_limit + max((len(entries) for _, entries in earlier.values()), default=0)
    with config.patch(recompile_limit=limit), patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)):
        try:
            yield
        finally:
            for code in _compiled_code():
                _, kept = earlier.get(id(code), (code, []))
                if not kept:
                    reset_code(code)
                for entry in _debug_get_cache_entry_list(code):
                    if entry not in kept and entry.guard_manager.extra_state is not None:
                        _retire(entry)


def _guard_against_shadowing(output: Any) -> None:
    """An entry in a module's `__dict__` hides the parameter or child of that name, unseen by Dynamo."""
    origins = set()
    for guard in output.guards:
        origin = guard.originating_source
        while origin is not None and origin not in origins:
            origins.add(origin)
            origin = getattr(origin, "base", None)
    for origin in origins:
        is_named = isinstance(origin, source.DictGetItemSource) and isinstance(origin.index, str)
        if is_named and getattr(origin.base, "member", None) in ("_parameters", "_buffers", "_modules"):
            absent = functools.partial(guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=origin.index)
            output.guards.add(origin.base.base.make_guard(absent))


def _method_attributes(classes: set[type], traced: set[CodeType]) -> Iterator[tuple[object, str]]:
    """Each attribute, of a class or a function, that would change if a traced method were edited."""
    for cls in classes:
        for base in filter(_is_users, cls.__mro__):
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else member
                function = (
                    function.__func__ if isinstance(function, (staticmethod, classmethod)) else function
                )
                if isinstance(function, FunctionType) and function.__code__ in traced:
                    yield from ((cls, name), (base, name), (function, "__code__"))


def trace(
    function: FunctionType,
    scope: dict[str, Any],
    history: dict[Any, Any],
    backend: Callable[[GraphModule], Callable[..., Any]],
) -> Trace:
    """Trace `function` on the frame variables `scope`, up to its end or its first graph break.

    `history` carries what has varied from one trace of a function to the next.
    """
    if config.disable:
        raise RuntimeError("Dynamo is disabled")
    code, namespace, compiled = function.__code__, function.__globals__, {}

    def compile_graph(module: GraphModule, inputs: object) -> Callable[..., Any]:
        compiled[module.meta["backend_id"]] = run = backend(module)
        return run

    builtins: Any = function.__builtins__  # type: ignore[attr-defined, unused-ignore]
    closure: Any = function.__closure__ or ()
    with _quietly(), _isolated(history), _supervised() as read:
        result = convert_frame.compile_frame(
            code, namespace, dict(scope), builtins, closure, compile_graph, False, set(), frame_state={}
        )
        output: Any = result.tracer_output.output_graph
        _guard_against_shadowing(output)
        with nullcontext() if _TRACER_HIDES_MODES else function_modes.temp_restore_stack():
            manager = _Guards(code, output)
    namespace.update(compiled)  # without the wrapper that hides the graph from torch.compile's hook
    # torch 2.11 builds the rest of a function with a closure in place, where we cannot step in.
    resumed = {name: namespace[name] for name in output.installed_globals if "__resume_at" in name}
    classes = {value if isinstance(value, type) else type(value) for value in read.values()}
    stop = output.compile_subgraph_reason
    return Trace(
        code=result.bytecode,
        check=manager.guard_manager.root.check,
        guarded_objects=manager.known_by_id,
        remove_globals=output.cleanups,
        graph_break=stop.reason if stop.graph_break else None,
        continuations={name: rest for name, rest in resumed.items() if isinstance(rest, FunctionType)},
        user_code=[each for each in output.traced_code if not each.co_filename.startswith(_LIBRARY_FOLDERS)],
        read=read,
        methods=list(_method_attributes(classes, set(output.traced_code))),
    )


def makes_continuation(function: FunctionType) -> bool:
    """For the rest of a function with a closure, Dynamo gives a function that makes it from the cells."""
    return not function.__code__.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)


def origin(placeholder: Node) -> str | None:
    """The expression for a graph's input, in terms of the frame's variables `L` and its globals `G`."""
    argument = placeholder.meta.get("grapharg")
    return None if argument is None else argument.source.name


def changes_inputs(graph: Graph) -> bool:
    """Whether the graph may write to the memory of one of its inputs, also through a view or `.data`."""
    examples = {
        node: unbatched(value)
        for node in graph.nodes
        if isinstance(value := node.meta.get("example_value"), torch.Tensor) and value.layout == torch.strided
    }
    written = {value.untyped_storage()._cdata for value in examples.values() if value._version}
    inputs = {value.untyped_storage()._cdata for node, value in examples.items() if node.op == "placeholder"}
    names = {getattr(node.target, "__name__", None) for node in graph.nodes}
    return bool(written & inputs or names.intersection(_UNCOUNTED_WRITERS))


def is_beyond_tensor_ops(node: Node) -> bool:
    """Whether a node runs a subgraph or enters a mode, and so only acts as written under a full compiler."""
    if node.op in ("get_attr", "call_module") or isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    if getattr(node.target, "__name__", None) in _VMAP_CALLS:
        return False
    packages = ("amp", "autograd", "_functorch", "_C._functorch", "_dynamo", "distributed")
    return (getattr(node.target, "__module__", None) or "").startswith(tuple(f"torch.{p}" for p in packages))
