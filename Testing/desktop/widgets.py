"""The four CTK and MRML widgets that the panel uses. A test checks their members against Slicer's own."""

# ruff: noqa: RUF012

from PySide6 import QtCore, QtGui, QtWidgets

from desktop.pythonqt import StandIn


class ctkCollapsibleButton(StandIn):
    properties = {"text": "", "collapsed": False}
    signals = ("contentsCollapsed(bool)",)

    def changed(self, name):
        self.setContentsMargins(0, 24, 0, 0)
        if name == "collapsed":
            self.setMaximumHeight(24 if self._collapsed else 9999)
            self.setMinimumHeight(24 if self._collapsed else 0)
            self.send("contentsCollapsed", self._collapsed)

    def paintEvent(self, event):
        with QtGui.QPainter(self) as painter:
            bar = QtCore.QRect(0, 0, self.width(), 24)
            painter.fillRect(bar, self.palette().midlight())
            painter.drawText(bar, QtCore.Qt.AlignVCenter, f"  {'▸' if self._collapsed else '▾'} {self._text}")


class ctkSliderWidget(StandIn):
    properties = {"value": 0.0, "minimum": 0.0, "maximum": 99.0, "decimals": 2, "singleStep": 1.0, "pageStep": 10.0}
    signals = ("valueChanged(double)",)

    def __init__(self):
        super().__init__()
        self.slider, self.box = QtWidgets.QSlider(QtCore.Qt.Horizontal), QtWidgets.QDoubleSpinBox()
        self.slider.setRange(0, 100)
        self.fill(self.slider, self.box)
        self.box.valueChanged.connect(self.moved)
        self.slider.sliderMoved.connect(
            lambda place: self.box.setValue(self._minimum + place / 100 * (self._maximum - self._minimum))
        )

    def changed(self, name):
        getattr(self.box, "set" + name[0].upper() + name[1:], lambda value: None)(getattr(self, "_" + name))
        self._value = self.box.value()
        self.slider.setValue(round(100 * (self._value - self._minimum) / (self._maximum - self._minimum)))

    def moved(self, value):
        self._value = value
        self.changed("value")
        self.send("valueChanged", value)


class ctkPathLineEdit(StandIn):
    properties = {"currentPath": "", "filters": 0}
    signals = ("currentPathChanged(QString)",)
    enums = {"Dirs": 1, "Files": 2}

    def __init__(self):
        super().__init__()
        self.line = QtWidgets.QLineEdit()
        self.fill(self.line, QtWidgets.QToolButton(text="…"))
        self.line.textChanged.connect(lambda text: self.send("currentPathChanged", text))

    def changed(self, name):
        self.line.setText(self._currentPath)


class qMRMLNodeComboBox(StandIn):
    properties = {
        "nodeTypes": [],
        "showChildNodeTypes": True,
        "noneEnabled": False,
        "addEnabled": True,
        "removeEnabled": True,
        "selectNodeUponCreation": True,
    }
    methods = ("setMRMLScene", "currentNode", "setCurrentNode", "addAttribute")
    signals = ("currentNodeChanged(vtkMRMLNode*)", "nodeActivated(vtkMRMLNode*)")

    def __init__(self):
        super().__init__()
        self.scene, self.node, self.attributes, self.tags = None, None, {}, []
        self.box = QtWidgets.QComboBox()
        self.fill(self.box)

    def addAttribute(self, node_type, name, value):
        self.attributes[name] = value

    def setMRMLScene(self, scene):
        for tag in self.tags:
            self.scene.RemoveObserver(tag)
        self.scene, self.tags = scene, []
        if scene:
            self.tags.append(scene.AddObserver(scene.NodeRemovedEvent, lambda *_: self.removed()))
            self.tags.append(scene.AddObserver(scene.EndBatchProcessEvent, lambda *_: self.rebuilt()))

    def removed(self):
        """The real one moves to a neighbour, and announces its node again when any other leaves the list."""
        if not self.scene.IsBatchProcessing():
            if self.node and self.node not in self.offered():
                self.node = next(reversed(self.offered()), None)
            self.send("currentNodeChanged", self.node)

    def rebuilt(self):
        self.node = self.node if self.node in self.offered() else None
        self.send("currentNodeChanged", self.node)

    def offered(self):
        nodes = self.scene.GetNodes() if self.scene else ()
        return [
            node
            for node in nodes
            if node.GetClassName() in self._nodeTypes
            and not node.GetHideFromEditors()
            and all(node.GetAttribute(name) == value for name, value in self.attributes.items())
        ]

    def currentNode(self):
        return self.node

    def setCurrentNode(self, node):
        before, self.node = self.node, node if node in self.offered() else None
        self.box.clear()
        self.box.addItem(self.node.GetName() if self.node else "None")
        if before is not self.node:
            self.send("currentNodeChanged", self.node)

    def pick(self, node):
        """What the user does with the mouse."""
        assert node is None or node in self.offered()
        self.setCurrentNode(node)
        self.send("nodeActivated", node)
