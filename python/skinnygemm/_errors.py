"""The exceptions of the package."""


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
