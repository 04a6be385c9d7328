"""PySide's objects behind PythonQt's rules.

Properties are attributes and hide getters, methods take no keywords, objects take no new attributes, signals are
connected by signature, callbacks get as many arguments as they declare, and their exceptions are only logged.
"""

import inspect

from PySide6 import QtCore, QtWidgets

logged_errors = []


def unwrap(value):
    return object.__getattribute__(value, "_real") if isinstance(value, Wrapped) else value


def wrap(value):
    return Wrapped(value) if isinstance(value, QtCore.QObject) else value


def _qt_class(real):
    return next(one for one in type(real).__mro__ if one.__module__.startswith("PySide6"))


def _property(real, name):
    """A stand-in inherits no more from Qt than the class it stands for does."""
    meta = _qt_class(real).staticMetaObject
    return meta.property(index) if (index := meta.indexOfProperty(name)) >= 0 else None


class Wrapped:
    """A stand-in class lists its own `properties`, `methods` and `signals`, and has no others."""

    def __init__(self, real):
        object.__setattr__(self, "_real", real)

    def __getattr__(self, name):
        real = unwrap(self)
        if name in getattr(real, "properties", ()):
            return getattr(real, "_" + name)
        if _property(real, name):
            return real.property(name)
        if name not in getattr(real, "methods", ()) and not callable(getattr(_qt_class(real), name, None)):
            raise AttributeError(f"{type(real).__name__} has no attribute named {name!r}")
        return lambda *arguments: wrap(getattr(real, name)(*map(unwrap, arguments)))

    def __setattr__(self, name, value):
        real = unwrap(self)
        if name in getattr(real, "properties", ()):
            real.assign(name, value)
        elif not (_property(real, name) and _property(real, name).write(real, value)):
            raise AttributeError(f"{name!r} is not a writable property of {type(real).__name__}, or {value!r} is wrong")

    def connect(self, signature, callback):
        real = unwrap(self)
        declared = len(inspect.signature(callback).parameters)
        name, types = signature.rstrip(")").split("(")

        def receive(*arguments):
            try:
                callback(*arguments[: min(declared, len(types.split(",")) if types else 0)])
            except Exception as error:
                logged_errors.append(error)

        if signature in getattr(real, "signals", ()):
            real.receivers_of.setdefault(name, []).append(receive)
        elif _qt_class(real).staticMetaObject.indexOfSignal(signature) >= 0:
            getattr(real, name).connect((lambda value: receive(value)) if types else (lambda: receive()))
        else:
            raise ValueError(f"{type(real).__name__} has no signal {signature}")


class Exposed:
    """A class as PythonQt shows it: a constructor and its enumerations."""

    def __init__(self, real_class):
        self._class = real_class

    def __call__(self, *arguments):
        return Wrapped(self._class(*map(unwrap, arguments)))

    def __getattr__(self, name):
        return getattr(self._class, "enums", {})[name]


class StandIn(QtWidgets.QWidget):
    properties, methods, signals = {}, (), ()

    def __init__(self):
        super().__init__()
        self.receivers_of = {}
        vars(self).update({"_" + name: value for name, value in self.properties.items()})

    def assign(self, name, value):
        expected = type(self.properties[name])
        if not isinstance(value, (int, float) if expected is float else expected):
            raise TypeError(f"{name} takes {expected.__name__}, not {value!r}")
        setattr(self, "_" + name, expected(value))
        self.changed(name)

    def changed(self, name):
        pass

    def send(self, name, value):
        for receive in self.receivers_of.get(name, []):
            receive(value)

    def fill(self, *children):
        layout = QtWidgets.QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for child in children:
            layout.addWidget(child)
