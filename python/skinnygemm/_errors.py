"""The exceptions of the package."""

NO_GRADIENT = "skinnygemm is for inference and has no gradient; use torch's own operations to train"


class Error(Exception):
    """The base of every error that skinnygemm raises."""

    __module__ = "skinnygemm"


class ArgumentError(Error, ValueError):
    """A shape, value, name or option is not acceptable, or no permitted kernel serves the call."""

    __module__ = "skinnygemm"


class ArgumentTypeError(Error, TypeError):
    """An argument, or the elements of an array, have a type that the operation does not take."""

    __module__ = "skinnygemm"


class DeviceError(Error, RuntimeError):
    """A GPU, its driver or its compiler is missing or has failed."""

    __module__ = "skinnygemm"


class OutOfMemoryError(Error, MemoryError):
    """Host or device memory ran out."""

    __module__ = "skinnygemm"


class CheckpointError(Error, ValueError):
    """A model's files are missing, damaged, or in a layout that cannot be read."""

    __module__ = "skinnygemm"


class UnknownLayerError(Error, KeyError, ValueError):
    """A model has no layer of that name."""

    __module__ = "skinnygemm"
    # A KeyError would quote the message.
    __str__ = Error.__str__


class CheckpointWarning(UserWarning):
    """A layer was read, but its values may not be those that the writer meant."""

    __module__ = "skinnygemm"


class PerformanceWarning(UserWarning):
    """A call or a model runs far slower than it could, or the problems of a program cannot be recorded."""

    __module__ = "skinnygemm"
