"""Hessian-free training: truncated Gauss-Newton steps by conjugate gradients."""

from dunnock.training.hessian_free.trainer import HessianFree

__all__ = ["HessianFree"]
