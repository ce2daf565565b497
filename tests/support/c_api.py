"""Loads a SavedModel through TensorFlow's C API, as TensorFlow Serving does, and calls its signatures."""

import ctypes
from pathlib import Path

import numpy as np

POINTER = ctypes.c_void_p
TEXT_BYTES = 24  # of a TF_TString


class Output(ctypes.Structure):
    _fields_ = (("operation", POINTER), ("index", ctypes.c_int))


class Buffer(ctypes.Structure):
    _fields_ = (("data", POINTER), ("length", ctypes.c_size_t))


class CModel:
    def __init__(self, folder):
        import tensorflow as tf

        self._library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")))
        self._status, self._graph, meta = map(self._c, ("NewStatus", "NewGraph", "NewBuffer"))
        tags, options = (ctypes.c_char_p * 1)(b"serve"), self._c("NewSessionOptions")
        arguments = options, None, bytes(Path(folder)), tags, 1, self._graph, meta
        self._session = self._checked("LoadSessionFromSavedModel", *arguments)
        buffer = Buffer.from_address(meta.value)
        content = ctypes.string_at(buffer.data, buffer.length)
        self.signatures = tf.compat.v1.MetaGraphDef.FromString(content).signature_def

    def __call__(self, signature, inputs):
        import tensorflow as tf

        definition = self.signatures[signature]
        assert inputs.keys() == definition.inputs.keys()
        infos = [definition.inputs[name] for name in inputs]
        tensors = (POINTER * len(inputs))(*map(self._tensor, inputs.values(), infos))
        outputs = dict(definition.outputs)
        results = (POINTER * len(outputs))()
        feeds = self._places(infos), tensors, len(inputs)
        fetches = self._places(list(outputs.values())), results, len(outputs)
        self._checked("SessionRun", self._session, None, *feeds, *fetches, None, 0, None)
        answer = {}
        for (name, info), tensor in zip(outputs.items(), map(POINTER, results), strict=True):
            rank = self._c("NumDims", tensor, kind=ctypes.c_int)
            shape = [self._c("Dim", tensor, i, kind=ctypes.c_int64) for i in range(rank)]
            size = self._c("TensorByteSize", tensor, kind=ctypes.c_size_t)
            content = ctypes.string_at(self._c("TensorData", tensor), size)
            answer[name] = np.frombuffer(content, tf.as_dtype(info.dtype).as_numpy_dtype).reshape(
                shape
            )
        return answer

    def _tensor(self, values, info):
        import tensorflow as tf

        values = np.ascontiguousarray(values, tf.as_dtype(info.dtype).as_numpy_dtype)
        size = values.size * TEXT_BYTES if values.dtype == object else values.nbytes
        shape = (ctypes.c_int64 * values.ndim)(*values.shape)
        tensor = self._c("AllocateTensor", info.dtype, shape, values.ndim, ctypes.c_size_t(size))
        data = self._c("TensorData", tensor)
        if values.dtype != object:
            ctypes.memmove(data, values.tobytes(), size)
            return tensor
        for i, text in enumerate(values.flat):
            self._c("StringInit", place := POINTER(data.value + i * TEXT_BYTES))
            self._c("StringCopy", place, text, ctypes.c_size_t(len(text)))
        return tensor

    def _places(self, infos):
        names = [info.name.split(":") for info in infos]
        found = [
            (self._c("GraphOperationByName", self._graph, op.encode()), int(i)) for op, i in names
        ]
        return (Output * len(found))(*found)

    def _c(self, name, *arguments, kind=POINTER):
        function = getattr(self._library, f"TF_{name}")
        function.restype = kind
        result = function(*arguments)
        return POINTER(result) if kind is POINTER else result

    def _checked(self, name, *arguments):
        result = self._c(name, *arguments, self._status)
        if message := self._c("Message", self._status, kind=ctypes.c_char_p):
            raise RuntimeError(message.decode())
        return result
