from lstmext.backends.cpu import Workspace

__all__ = ["Workspace"]
