"""The warm interpreter of a pool: `python -c SOURCE CONTROL_FD MODULE...`.

It imports the modules, and then forks a child into each cell that the agent has made. The child
waits there for its arguments, and runs them as `python ARGUMENTS` would. It is written for Python 3.7
and later, and imports little, since each page that it holds makes every fork slower.
"""

from __future__ import annotations

import _io
import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import ctypes
import gc
import os
import select
import struct
import sys
from importlib.machinery import SourceFileLoader
from os import _exit, getpid, kill

# Graders disarm `os` and the builtins before they run an answer, and the end of a run must still work.
__builtins__ = dict(vars(sys.modules["builtins"]))  # type: ignore[assignment]

WORK = "/tmp/work"
READY = b"ready"
MAX_MESSAGE = 1 << 16

NEW_MOUNTS, NEW_IPC, NEW_PIDS, NEW_NETWORK = 1 << 17, 1 << 27, 1 << 29, 1 << 30
NEW_CGROUPS = 1 << 25
EVERY_KIND_OF_CHILD = 1 << 30
PR_SET_DUMPABLE = 4
CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
# CAP_DAC_OVERRIDE, as effective, permitted and inheritable. The agent says why.
READ_ALL = struct.pack("6I", 2, 2, 2, 0, 0, 0)

libc = ctypes.CDLL(None, use_errno=True)
setns, capset, prctl, fflush = libc.setns, libc.capset, libc.prctl, libc.fflush
fopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p, use_errno=True)(("fopen", libc))

# `compile` reads a source by other rules than the interpreter does, and words its errors otherwise.
run_file = ctypes.pythonapi.PyRun_FileExFlags
run_file.restype = Object = ctypes.py_object
run_file.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, Object, Object, ctypes.c_int, ctypes.c_void_p
FILE_INPUT = 257
finalize = ctypes.PYFUNCTYPE(None, Object)(("PyObject_CallFinalizer", ctypes.pythonapi))


def check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def serve(agent: _socket.socket) -> tuple[int, list[int]]:
    """Returns only in a child, with its user and the descriptors of its cell."""
    children: dict[int, bytes] = {}
    # A call can give this process children of its own making, and can delay the end of one by tracing it.
    # So it reaps whatever has ended, and waits for none.
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    usual_handler = _signal.signal(_signal.SIGCHLD, lambda *_: None)
    usual_waker = _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    while True:
        if woken in select.select([agent.fileno(), woken], [], [])[0]:
            os.read(woken, MAX_MESSAGE)
            reap(agent, children)
            continue
        order, rights, _, _ = agent.recvmsg(64, 256)
        if not order:
            _exit(0)
        number, user = order.split()
        descriptors = list(memoryview(rights[0][2]).cast("i"))
        check(setns(descriptors[0], NEW_PIDS))
        pid = os.fork()
        if pid == 0:
            _signal.set_wakeup_fd(usual_waker)
            _signal.signal(_signal.SIGCHLD, usual_handler or _signal.SIG_DFL)
            for descriptor in (agent.detach(), woken, waker):
                os.close(descriptor)
            return int(user), descriptors
        children[pid] = number
        for descriptor in descriptors:
            os.close(descriptor)


def reap(agent: _socket.socket, children: dict[int, bytes]) -> None:
    try:
        while True:
            pid, status, usage = os.wait4(-1, os.WNOHANG | EVERY_KIND_OF_CHILD)
            if pid == 0:
                return
            if pid in children and not os.WIFSTOPPED(status):
                agent.send(b"%s %d %d" % (children.pop(pid), status, usage.ru_maxrss))
    except ChildProcessError:
        pass


def enter(user: int, descriptors: list[int]) -> list[str]:
    """Gives up all that is not the cell's, and waits for the arguments."""
    keeper, control, *rest = descriptors
    try:
        for entrance in rest[3:]:
            os.write(entrance, b"0")
        check(setns(keeper, NEW_MOUNTS | NEW_IPC | NEW_NETWORK | NEW_CGROUPS))
        for target, stream in enumerate(rest[:3]):
            os.dup2(stream, target)
        for descriptor in (keeper, *rest):
            os.close(descriptor)
        os.setsid()
        os.chdir(WORK)
        score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(score, b"1000")
        os.close(score)
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
        check(capset(CAPABILITY_HEADER, READ_ALL))
        check(prctl(PR_SET_DUMPABLE, 1, 0, 0, 0))
        reseed()
    except BaseException as error:
        os.write(control, repr(error).encode())
        os._exit(1)
    os.write(control, READY)
    arguments = os.read(control, MAX_MESSAGE)
    os.close(control)
    if not arguments:
        os._exit(1)
    return os.fsdecode(arguments).split("\0")


def reseed() -> None:
    """The `random` module sees to its own generator."""
    modules = sys.modules
    if "numpy.random" in modules:
        modules["numpy.random"].seed(memoryview(os.urandom(16)).cast("I").tolist())
    if "sympy.core.random" in modules:
        modules["sympy.core.random"].seed(os.urandom(16))
    if "torch" in modules:
        modules["torch"].seed()


def discount_own_frames() -> None:
    """Lets a program recurse as deep as it could with no frames of ours below it."""
    # The module, `start` and `run`. Before 3.12 the call into C counts too.
    if (3, 9) <= sys.version_info < (3, 12):
        for _ in range(4):
            ctypes.pythonapi.Py_LeaveRecursiveCall()
    else:
        sys.setrecursionlimit(sys.getrecursionlimit() + 3)


def forget_shadowed_modules() -> None:
    """A file of the call comes before a module of that name which was only loaded ahead."""
    for file in os.listdir(WORK):
        name = file[:-3]
        if file.endswith(".py") and name in sys.modules and name not in sys.builtin_module_names:
            for loaded in [it for it in sys.modules if it.partition(".")[0] == name]:
                del sys.modules[loaded]


def run(arguments: list[str]) -> int:
    """Returns the exit code, or a signal's number negated."""
    forget_shadowed_modules()
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(__annotations__={}, __builtins__=sys.modules["builtins"])
    sys.path.insert(0, WORK)
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[sys.orig_argv.index("-c") :] = arguments
    try:
        if arguments[0] == "-m":
            sys.argv[:] = ["-m", *arguments[2:]]
            __import__("runpy")._run_module_as_main(arguments[1])
        else:
            sys.argv[:] = arguments
            path = os.path.join(WORK, arguments[0])
            vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            name = os.fsencode(path)
            file = fopen(name, b"rb")
            check(0 if file else -1)
            run_file(file, name, FILE_INPUT, vars(main), vars(main), True, None)
    except BaseException as caught:
        error = without_own_frame(caught)
    else:
        error = None  # type: ignore[assignment]
    flush_streams("stderr", "stdout")
    if error is None:
        return 0
    return exit_code(error) if isinstance(error, SystemExit) else report(error)


def without_own_frame(error: BaseException) -> BaseException:
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    return error


def report(error: BaseException) -> int:
    """As the interpreter does for an exception that nothing has caught."""
    details = sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    if not hasattr(sys, "excepthook"):
        complain("sys.excepthook is missing")
        sys.excepthook = sys.__excepthook__
    try:
        sys.excepthook(*details)
    except SystemExit as request:
        return exit_code(request)
    except BaseException as failure:
        complain("Error in sys.excepthook:")
        sys.__excepthook__(type(failure), without_own_frame(failure), failure.__traceback__)
        complain("\nOriginal exception was:")
        sys.__excepthook__(*details)
    return -_signal.SIGINT if type(error) is KeyboardInterrupt else 1


def exit_code(request: SystemExit) -> int:
    code = request.code
    if code is None:
        return 0
    if isinstance(code, int):
        return code & 0xFF if -sys.maxsize - 1 <= code <= sys.maxsize else 0xFF
    complain(code)
    return 1


def complain(message: object) -> None:
    try:  # noqa: SIM105 - contextlib would be one more module in every fork.
        print(message, file=getattr(sys, "stderr", None) or sys.__stderr__)
    except Exception:
        pass


def flush(stream: object) -> Exception | None:
    """Returns what went wrong."""
    try:
        if stream is not None and not getattr(stream, "closed", False):
            stream.flush()  # type: ignore[attr-defined]
    except Exception as error:
        return error
    return None


def flush_streams(*names: str) -> None:
    for name in names:
        flush(getattr(sys, name, None))


def with_finalizers() -> list[object]:
    """The program's objects that have one. Only its own are not frozen."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    return [item for item in objects if type(item) in kinds] if kinds else []


def release_objects() -> None:
    found = with_finalizers()
    if not found:
        return
    # First, since the collector may close a file before the buffer above it.
    for item in found:
        if isinstance(item, _io._IOBase):
            flush(item)
    found = item = sys.last_type = sys.last_value = sys.last_traceback = None  # type: ignore[assignment]
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    sys.modules.pop("__main__", None)
    gc.collect()
    # What other modules hold, unless a daemon thread may still be using it.
    if len(sys._current_frames()) == 1:
        for item in with_finalizers():
            if not isinstance(item, _io._IOBase):
                finalize(item)


def finish(code: int) -> None:
    """Does of an interpreter's end what a program can see. The rest would take longer than most calls."""
    try:
        if "threading" in sys.modules:
            sys.modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        failure = flush(getattr(sys, "stdout", None))
        if failure is not None:
            complain(f"Exception ignored in: {sys.stdout!r}\n{type(failure).__name__}: {failure}")
        if (flush(getattr(sys, "stderr", None)) or failure) and code >= 0:
            code = 120
        release_objects()
    finally:
        flush_streams("__stdout__", "__stderr__")
        fflush(None)
        if code < 0:
            _signal.signal(-code, _signal.SIG_DFL)
            kill(getpid(), -code)
        _exit(code)


def start() -> None:
    agent = _socket.socket(fileno=int(sys.argv[1]))
    if sys.path[0] == "":
        del sys.path[0]
    try:
        for name in sys.argv[2:]:
            __import__(name)
    except BaseException as error:
        # The agent reads this once the socket has closed.
        print(f"cannot preload {name}: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
    # What the modules have printed must not wait in a buffer for each child to print it.
    flush(sys.stdout)
    flush(sys.stderr)
    fflush(None)
    discount_own_frames()
    # From 3.13 on, a traceback through any `exec` would quote this source.
    getattr(sys.modules.get("linecache"), "cache", {}).pop("<string>", None)
    # A collection in a child then neither visits nor copies what is shared.
    gc.collect()
    gc.freeze()
    agent.send(READY)
    finish(run(enter(*serve(agent))))


# These functions live in this module, which would be emptied once `__main__` is another.
own_module = sys.modules["__main__"]
start()
