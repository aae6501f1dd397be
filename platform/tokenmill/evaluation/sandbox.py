"""Runs generated Python in bubblewrap: no network, no user's files, little time and memory."""

import errno
import functools
import os
import platform
import secrets
import shutil
import struct
import subprocess
import sys
import tempfile

from tokenmill.errors import UserError

SECONDS, MEMORY_BYTES, _DISK_BYTES = 10, 1 << 30, 64 << 20
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
# The proof is printed only after the last test, so that an early `exit(0)` does not pass.
_RUNNER = f"""
import os, resource, sys
def main():
    limits = {{"AS": {MEMORY_BYTES}, "FSIZE": {_DISK_BYTES}, "NOFILE": 32, "CORE": 0}}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    proof, _, program = sys.stdin.buffer.read().partition(b"\\n")
    out, nowhere, write, end = os.dup(1), os.open(os.devnull, os.O_WRONLY), os.write, os._exit
    os.dup2(nowhere, 1), os.dup2(nowhere, 2)
    try:
        exec(compile(program, "answer.py", "exec"), {{"__name__": "answer"}})
        write(out, proof)
    except BaseException as error:
        write(out, repr(error)[:200].encode(errors="replace"))
    end(0)
main()
"""
# The kernel's number for each architecture, for clone, and for the other calls that would give a
# program memory outside its limit: fork, vfork, clone3, memfd_create, shmget, semget, msgget,
# unshare and mount.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 56, (57, 58, 435, 319, 29, 64, 68, 272, 165)),
    "aarch64": (0xC00000B7, 220, (435, 279, 194, 190, 186, 97, 40)),
}


@functools.cache
def check_sandbox() -> None:
    if not shutil.which("bwrap") or platform.machine() not in _SYSTEM_CALLS:
        raise UserError("code tasks run only in a sandbox: install bubblewrap, on x86-64 or Arm")
    if failure := failure_of("pass"):
        raise UserError(f"code tasks run only in a sandbox, and bubblewrap fails here: {failure}")


def failure_of(program: str, seconds: float = SECONDS) -> str | None:
    """None if it runs to its end."""
    proof = secrets.token_hex(16).encode()
    with tempfile.TemporaryFile() as rules, tempfile.TemporaryFile() as output:
        rules.write(_one_process_filter())
        rules.seek(0)
        try:
            subprocess.run(
                _command(rules.fileno()),
                input=proof + b"\n" + program.encode(errors="replace"),
                stdout=output,
                stderr=output,
                pass_fds=[rules.fileno()],
                timeout=seconds,
                env={},
            )
        except subprocess.TimeoutExpired:
            return f"it ran for over {seconds:g} seconds"
        output.seek(0)
        said = output.read(300)
    return None if said == proof else said.decode(errors="replace").strip() or "it ended early"


def _command(rules: int) -> list[str]:
    python = os.path.realpath(sys.executable)
    visible = [*_SYSTEM, os.path.join(sys.base_prefix, "lib"), python]
    return [
        str(shutil.which("bwrap")),
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *("--size", str(_DISK_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp", "--dev", "/dev"),
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--seccomp", str(rules)),
        *(python, "-I", "-S", "-c", _RUNNER),
    ]


def _one_process_filter() -> bytes:
    """A seccomp program that allows threads but no processes, as the limits are for each process.

    An instruction is (operation, instructions skipped if true, and if false, operand).
    """
    load, equals, at_least, has_bits, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, deny = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | errno.ENOSYS)
    architecture, clone, others = _SYSTEM_CALLS[platform.machine()]
    clone_thread, x32_calls = 0x10000, 0x40000000
    program = [(load, 0, 0, 4), (equals, 1, 0, architecture), deny]
    program += [(load, 0, 0, 0), (at_least, 0, 1, x32_calls), deny]
    for call in others:
        program += [(equals, 0, 1, call), deny]
    program += [
        (equals, 0, 3, clone),
        (load, 0, 0, 16),
        (has_bits, 1, 0, clone_thread),
        deny,
        allow,
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
