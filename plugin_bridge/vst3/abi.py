"""A minimal VST3 effect whose methods are Python callbacks.

A VST3 object is a pointer to a table of C functions. The tables below list them in the order of
Steinberg's interfaces, under Steinberg's names. They are made with cffi because it passes on every
exception, even a Ctrl-C that arrives before a callback's first line.
"""

import struct
from collections.abc import Callable
from typing import Any

import cffi
import numpy as np

from diffbuf.plugin_bridge.processor import TrackedProcessor

Method = tuple[str, Callable[..., object]]
"""A C signature and the function behind it."""

ffi = cffi.FFI()
ffi.cdef("""
    typedef struct { char vendor[64], url[256], email[128]; int flags; } FactoryInfo;
    typedef struct { char id[16]; int cardinality; char category[32], name[64]; } ClassInfo;
    typedef struct { int media, direction, channels; char16_t name[128]; int type, flags; } BusInfo;
    typedef struct { int mode, sample_size, max_frames; double sample_rate; } ProcessSetup;
    typedef struct { int channels; uint64_t silence; float **buffers; } Bus;
    typedef struct { int mode, sample_size, frames, input_count, output_count; Bus *input, *output; } Data;
    extern void *factory;
""")

UNKNOWN = struct.pack(">4I", 0x00000000, 0x00000000, 0xC0000000, 0x00000046)
FACTORY = struct.pack(">4I", 0x7A4D811C, 0x52114A1F, 0xAED9D2EE, 0x0B43BF9F)
PLUGIN_BASE = struct.pack(">4I", 0x22888DDB, 0x156E45AE, 0x8358B348, 0x08190625)
COMPONENT = struct.pack(">4I", 0xE831FF31, 0xF2D54301, 0x928EBBEE, 0x25697802)
AUDIO_PROCESSOR = struct.pack(">4I", 0x42043F99, 0xB7DA453C, 0xA569E79D, 0x9AAEC33D)
EDIT_CONTROLLER = struct.pack(">4I", 0xDCD7BBE3, 0x7742448D, 0xA874AACC, 0x979C759E)

OK, FALSE, NO_INTERFACE = 0, 1, -1
AUDIO_MEDIA = FLOAT32 = 0
STEREO = 0b11


def _constant(value: object, c_type: str = "int") -> Method:
    """A method that ignores its arguments, which C's calling convention allows."""
    return f"{c_type}(void *)", lambda: value


class _Object:
    """A VST3 object with several interfaces. Its owner decides how long it lives, not the host."""

    def __init__(self, report: Callable[[BaseException], None]) -> None:
        self.report = report
        self._interfaces: dict[bytes, Any] = {}
        self._owned: list[object] = []

    def query_interface(self, interface_id: Any, result: Any) -> int:
        result[0] = self._interfaces.get(ffi.unpack(interface_id, 16), ffi.NULL)
        return OK if result[0] else NO_INTERFACE

    def _implement(self, *interface_ids: bytes, **methods: Method) -> None:
        methods = {
            "queryInterface": ("int(void *, char *, void **)", self.query_interface),
            "addRef": _constant(1),
            "release": _constant(1),
            **methods,
        }
        callbacks = [self._callback(*method) for method in methods.values()]
        table = ffi.new("void *[]", callbacks)
        pointer = ffi.new("void **", table)
        self._owned += [callbacks, table]
        self._interfaces.update(dict.fromkeys(interface_ids, pointer))

    def _callback(self, signature: str, function: Callable[..., object]) -> Any:
        return ffi.callback(
            signature,
            lambda this, *arguments: function(*arguments),
            onerror=lambda kind, error, traceback: self._fail(error.with_traceback(traceback)),
        )

    def _fail(self, error: BaseException) -> None:
        self.report(error)


class Component(_Object):
    """An effect with one input and one output bus of equal width, and no parameters.

    It is silent until it has a processor, and from an exception until the host resets it.
    Exceptions cannot cross the host, so they go to ``report``.
    """

    def __init__(self, report: Callable[[BaseException], None]) -> None:
        super().__init__(report)
        self.processor: TrackedProcessor | None = None
        self.abandoned = False
        """Whether the plug-in's Python object is gone, and the processor with it."""
        self.in_use = False
        """Whether the host may still call."""
        self._speakers = STEREO
        self._sample_rate = 0.0
        ok, false = _constant(OK), _constant(FALSE)
        self._implement(
            UNKNOWN,
            PLUGIN_BASE,
            COMPONENT,
            initialize=("int(void *)", lambda: self._set_in_use(True)),
            terminate=("int(void *)", lambda: self._set_in_use(False)),
            getControllerClassId=false,
            setIoMode=ok,
            getBusCount=("int(void *, int, int)", lambda media, direction: int(media == AUDIO_MEDIA)),
            getBusInfo=("int(void *, int, int, int, BusInfo *)", self._get_bus_info),
            getRoutingInfo=false,
            activateBus=ok,
            setActive=("int(void *, uint8_t)", self._set_active),
            setState=ok,
            getState=ok,
        )
        self._implement(
            AUDIO_PROCESSOR,
            setBusArrangements=("int(void *, uint64_t *, int, uint64_t *, int)", self._set_speakers),
            getBusArrangement=("int(void *, int, int, uint64_t *)", self._get_speakers),
            canProcessSampleSize=("int(void *, int)", lambda size: OK if size == FLOAT32 else FALSE),
            getLatencySamples=("uint32_t(void *)", self._get_latency),
            setupProcessing=("int(void *, ProcessSetup *)", self._set_up),
            setProcessing=ok,
            process=("int(void *, Data *)", self._process),
            getTailSamples=_constant(0),
        )
        # The host crashes without a controller, even though there is nothing to control.
        self._implement(
            EDIT_CONTROLLER,
            initialize=ok,
            terminate=ok,
            setComponentState=ok,
            setState=ok,
            getState=ok,
            getParameterCount=_constant(0),
            getParameterInfo=false,
            getParamStringByValue=false,
            getParamValueByString=false,
            normalizedParamToPlain=_constant(0.0, "double"),
            plainParamToNormalized=_constant(0.0, "double"),
            getParamNormalized=_constant(0.0, "double"),
            setParamNormalized=ok,
            setComponentHandler=ok,
            createView=_constant(ffi.NULL, "void *"),
        )

    def abandon(self) -> None:
        self.processor, self.abandoned = None, True

    def _fail(self, error: BaseException) -> None:
        if self.processor is not None:
            self.processor.failed = True
        super()._fail(error)

    def _set_in_use(self, in_use: bool) -> int:
        self.in_use = in_use
        return OK

    def _get_bus_info(self, media: int, direction: int, index: int, info: Any) -> int:
        main_bus, active_by_default = 0, 1
        info[0] = (media, direction, self._speakers.bit_count(), "Main", main_bus, active_by_default)
        return OK

    def _set_speakers(self, inputs: Any, input_count: int, outputs: Any, output_count: int) -> int:
        if not inputs[0] or inputs[0] != outputs[0]:
            return FALSE
        self._speakers = inputs[0]
        return OK

    def _get_speakers(self, direction: int, index: int, speakers: Any) -> int:
        speakers[0] = self._speakers
        return OK

    def _set_up(self, setup: Any) -> int:
        self._sample_rate = setup.sample_rate
        return OK

    def _set_active(self, active: int) -> int:
        # Only deactivation is a reset: the host activates again, mid-stream, when blocks grow.
        if not active and self.processor is not None:
            self.processor.reset()
        return OK

    def _get_latency(self) -> int:
        if self.processor is None or self.processor.failed:
            return 0
        self.processor.latency_is_fixed = True
        return self.processor.latency_samples(self._sample_rate, self._speakers.bit_count())

    def _process(self, data: Any) -> int:
        inputs, outputs = data.input.buffers, data.output.buffers
        channels, size_bytes = data.input.channels, 4 * data.frames
        block = np.empty((channels, data.frames), np.float32)
        for channel in range(channels):
            ffi.memmove(block[channel], inputs[channel], size_bytes)
            # The host works in place, so a failure would otherwise let the input through.
            ffi.memmove(outputs[channel], bytes(size_bytes), size_bytes)
        if self.abandoned:
            raise RuntimeError("A Python plug-in in this container was freed. Keep a reference to it.")
        if self.processor is not None and not self.processor.failed:
            block = np.ascontiguousarray(self.processor.process(block, self._sample_rate), np.float32)
            for channel in range(channels):
                ffi.buffer(outputs[channel], size_bytes)[:] = block[channel]
        return OK


class Factory(_Object):
    """The plug-in factory that the entry stub at ``stub_path`` returns. It gives the host ``component``."""

    def __init__(self, stub_path: str, name: str, report: Callable[[BaseException], None]) -> None:
        super().__init__(report)
        self.component: Component | None = None
        self._name = name.encode()
        self._implement(
            UNKNOWN,
            FACTORY,
            getFactoryInfo=("int(void *, FactoryInfo *)", self._get_factory_info),
            countClasses=_constant(1),
            getClassInfo=("int(void *, int, ClassInfo *)", self._get_class_info),
            createInstance=("int(void *, char *, char *, void **)", self._create_instance),
        )
        self._stub = ffi.dlopen(stub_path)
        self._stub.factory = self._interfaces[FACTORY]

    def _get_factory_info(self, info: Any) -> int:
        info[0] = (self._name, b"", b"", 0)
        return OK

    def _get_class_info(self, index: int, info: Any) -> int:
        many_instances = 0x7FFFFFFF
        info[0] = (self._name[:16].ljust(16), many_instances, b"Audio Module Class", self._name)
        return OK

    def _create_instance(self, class_id: Any, interface_id: Any, result: Any) -> int:
        if self.component is None:
            return NO_INTERFACE
        return self.component.query_interface(interface_id, result)
