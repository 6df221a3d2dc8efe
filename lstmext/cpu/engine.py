from lstmext import Workspace

__all__ = ["Workspace"]
