"""Mount an overlay on each top-level folder, in a mount namespace of our own, and then become the command."""

import ctypes
import os
import signal
import sys

_NEW_MOUNT_NAMESPACE, _BIND, _RECURSIVE, _PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


def main(scratch: str, kept: str, *command: str) -> None:
    libc, start = ctypes.CDLL(None, use_errno=True), os.getcwd()

    def call(name: str, *arguments: object) -> None:
        if getattr(libc, name)(*(os.fsencode(each) if isinstance(each, str) else each for each in arguments)):
            sys.exit(f"gradsleuth: cannot confine the program: {name}: {os.strerror(ctypes.get_errno())}")

    call("unshare", _NEW_MOUNT_NAMESPACE)
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    record = os.open(kept, os.O_PATH)
    os.chdir(scratch)
    for name in os.listdir("/"):
        top = f"/{name}"
        if name not in ("proc", "sys", "dev", "mnt") and os.path.isdir(top) and not os.path.islink(top):
            os.makedirs(f"upper{top}", exist_ok=True)
            os.makedirs(f"work{top}", exist_ok=True)
            call("mount", "overlay", top, "overlay", 0, f"lowerdir={top},upperdir=upper{top},workdir=work{top}")
    call("mount", f"/proc/self/fd/{record}", kept, None, _BIND, None)
    os.chdir(start)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
