"""Writing a model as ONNX graphs, and running those on ONNX Runtime."""

from uniperceiver.export.runtime import ExportedModel
from uniperceiver.export.writing import export

__all__ = ["ExportedModel", "export"]
