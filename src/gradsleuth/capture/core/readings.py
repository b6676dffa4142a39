"""Bring results from an accelerator to the CPU together, since each transfer makes the host wait for the device.

Reduce a tensor on its own device, wrap the result in a `Readout`, and ask for the value as late as possible. The first
reading that is asked for fetches all that are waiting, whoever made them, in one transfer from each device. A reading
of tensors on the CPU is ready at once, so the same code serves both.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gradsleuth.capture.core import timer

MAX_WAITING_BYTES = 32 << 20  # Results that take more than this on the devices are fetched at once.
MIN_BYTES = 512  # CUDA's allocator rounds every tensor up to this size.

T = TypeVar("T")
_internals: Any = torch._C


class Readout(Generic[T]):
    """The value of `convert(*inputs)`, with each tensor on the CPU, and each reading replaced by its value.

    A tensor on an accelerator is read later, so it must be a result or a copy that nothing else will write to.
    """

    __slots__ = ("__weakref__", "_convert", "_inputs", "_stream", "_value", "is_ready")

    def __init__(self, convert: Callable[..., T], *inputs: Tensor | Readout[Any] | None) -> None:
        self._convert, self._inputs, self.is_ready = convert, inputs, False
        self._stream: torch.cuda.Stream | None = None
        for each in inputs:
            if each is not None and not (each.is_ready if isinstance(each, Readout) else each.is_cpu):
                _waiting.add(self)
                return
        self._finish()

    def get(self) -> T:
        """Return the value. This waits for the device unless the inputs have come along with another reading's."""
        if not self.is_ready:
            if self._on_devices():
                _waiting.fetch(self)
            self._finish()
        return self._value

    def _on_devices(self) -> list[Tensor]:
        return [each for each in self._inputs if isinstance(each, Tensor) and not each.is_cpu]

    def _finish(self) -> None:
        self._value: T = self._convert(*[each.get() if isinstance(each, Readout) else each for each in self._inputs])
        self._convert, self._inputs, self.is_ready = _itself, (), True


class Backlog:
    """Work that needs the values of readings. It is done in order: at once if possible, and otherwise by `finish`."""

    def __init__(self) -> None:
        self._work: deque[tuple[Readout[Any], Callable[[Any], object]]] = deque()

    def __len__(self) -> int:
        return len(self._work)

    def add(self, reading: Readout[T], use: Callable[[T], object]) -> None:
        if reading.is_ready and not self._work:
            use(reading.get())
        else:
            self._work.append((reading, use))

    def then(self, work: Callable[[], object]) -> None:
        """Add work that needs only the work before it."""
        self.add(known(None), lambda _: work())

    def finish(self) -> None:
        while self._work:
            reading, use = self._work.popleft()
            use(reading.get())


def known(value: T) -> Readout[T]:
    """Return a reading that is ready. It is made without `__init__`, since a large model needs thousands each step."""
    reading: Readout[T] = Readout.__new__(Readout)
    reading._value, reading.is_ready = value, True
    return reading


def together(readings: Iterable[Readout[T]]) -> Readout[list[T]]:
    return Readout(lambda *found: list(found), *readings)


def copy_of(tensor: Tensor) -> Readout[Tensor]:
    """Return a reading of a contiguous copy of the tensor as it is now."""
    return Readout(_itself, tensor.detach().clone(memory_format=torch.contiguous_format))


def on_host(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Return the tensors on the CPU, after one wait at most. Those that are there already are not copied."""
    return Readout(lambda *found: found, *tensors).get()


def _itself(value: Any) -> Any:
    return value


class _Waiting:
    """The readings with tensors on a device. One that its owner has dropped frees them, and is never fetched."""

    def __init__(self) -> None:
        self._readings: deque[weakref.ref[Readout[Any]]] = deque()
        self._bytes = 0

    def add(self, reading: Readout[Any]) -> None:
        if tensors := reading._on_devices():
            reading._stream = torch.cuda.current_stream(tensors[0].device) if tensors[0].is_cuda else None
            self._readings.append(weakref.ref(reading))
            self._bytes += sum(max(each.nbytes, MIN_BYTES) for each in tensors)
            if self._bytes > MAX_WAITING_BYTES:
                self.fetch(reading)

    def fetch(self, wanted: Readout[Any]) -> None:
        """Each device's backward pass has a thread of its own, so the readings are taken over in one assignment."""
        links, self._readings, self._bytes = self._readings, deque(), 0
        readings = dict.fromkeys([wanted, *filter(None, (link() for link in list(links)))])
        # The program may have made some of the tensors on a side stream. This orders the device's work, not the host's.
        for stream in filter(None, {reading._stream for reading in readings}):
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        with _internals.DisableTorchFunction(), _internals._DisableTorchDispatch():
            for tensor in (tensor for reading in readings for tensor in reading._on_devices()):
                by_device[tensor.device].append(tensor)
            copies = {id(tensor): copy for tensors in by_device.values() for tensor, copy in _download(tensors)}
        for reading in readings:
            reading._inputs = tuple(copies.get(id(each), each) for each in reading._inputs)


def _download(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair each of one device's tensors with a copy on the CPU. They travel as bytes, widest first to stay aligned."""
    tensors = sorted(tensors, key=Tensor.element_size, reverse=True)
    # A vector of one element counts as contiguous whatever its stride, which a view as bytes does not accept.
    flat = (each.detach().contiguous().as_strided((each.numel(),), (1,)) for each in tensors)
    parts = [each.view(torch.uint8) for each in flat]
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    with timer.waiting():
        fetched = joined.cpu().split([len(each) for each in parts])
    return [(each, part.view(each.dtype).view(each.shape).clone()) for each, part in zip(tensors, fetched, strict=True)]


_waiting = _Waiting()
