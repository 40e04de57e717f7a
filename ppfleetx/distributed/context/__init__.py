"""Context parallelism: ranks share each sequence by position, and in attention by head.

All of them compute the same loss, of which each differentiates an equal share. Every exchange has its exact adjoint as
its gradient, so the ranks' gradients are terms of one sum, as under data parallelism.
"""
