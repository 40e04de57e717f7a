from ppfleetx.core.module.basic_module import BasicModule

__all__ = ["BasicModule"]
